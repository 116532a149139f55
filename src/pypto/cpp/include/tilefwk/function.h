// FUNCTION, LOOP, IF and ELSE. As in Python's recording form, a block runs once for each path.
#pragma once

#include <exception>
#include <optional>
#include <set>

#include "tensor.h"

namespace npu::tile_fwk {

// Every kind records the same way.
enum class FunctionType { EAGER, STATIC, DYNAMIC, DYNAMIC_LOOP, DYNAMIC_LOOP_PATH };

class LoopRange {
public:
    explicit LoopRange(const SymbolicScalar &end) : LoopRange(0, end) {}
    LoopRange(const SymbolicScalar &begin, const SymbolicScalar &end, const SymbolicScalar &step = 1)
        : begin_(begin), end_(end), step_(step) {}

    const SymbolicScalar &Begin() const { return begin_; }
    const SymbolicScalar &End() const { return end_; }
    const SymbolicScalar &Step() const { return step_; }

private:
    SymbolicScalar begin_, end_, step_;
};

inline SymbolicScalar IsLoopBegin(const SymbolicScalar &index, const SymbolicScalar &begin, OPENPTO_SITE) {
    return SymbolicScalar(pto_::Call(site, ":is_begin", index, begin));
}

inline SymbolicScalar IsLoopEnd(const SymbolicScalar &index, const SymbolicScalar &end, OPENPTO_SITE) {
    return SymbolicScalar(pto_::Call(site, ":is_end", index, end));
}

} // namespace npu::tile_fwk

namespace openpto::detail {

struct SharedMemory {
    Tensors::Item output, input;
    friend void Encode(Message &out, const SharedMemory &pair) {
        out.AddAll('l', pair.output.tensor, pair.input.tensor);
    }
};

class Recording {
public:
    Recording(Site site, const std::string &name, const Tensors &inputs = {}, const Tensors &outputs = {},
              const std::vector<SharedMemory> &pairs = {})
        : site_(site), hold_(Bridge::Get().turn) {
        Call(site, ":begin", name, inputs, outputs, pairs);
    }
    Recording(const Recording &) = delete;

    // Whether the block is to run, for the first time or again.
    bool Next() {
        if (std::exchange(hasRun_, true)) {
            isOpen_ = false;
            isOpen_ = Call(site_, ":end", true).number;
        }
        return isOpen_;
    }

    ~Recording() noexcept(false) {
        if (!isOpen_ || !Bridge::Get().CompilerId()) {
            return;
        }
        if (std::uncaught_exceptions() == exceptions_) {
            Call(site_, ":end", false); // left by `return` or `break`
            return;
        }
        try {
            Call(site_, ":abandon");
        } catch (const npu::tile_fwk::Error &) { // the exception in flight says more
        }
    }

private:
    Site site_;
    std::lock_guard<std::recursive_mutex> hold_;
    int exceptions_ = std::uncaught_exceptions();
    bool isOpen_ = true, hasRun_ = false;
};

// A hint for Ascend.
struct UnrollList {
    UnrollList(std::initializer_list<SymbolicScalar> = {}) {}
    template <class T>
    UnrollList(const std::set<T> &) {}
    template <class T>
    UnrollList(const std::vector<T> &) {}
};

// A range that gives the index once for each path through the body.
class Loop {
public:
    Loop(Site site, const std::string &, npu::tile_fwk::FunctionType, const char *index,
         const npu::tile_fwk::LoopRange &range, const UnrollList & = {}, bool = false, bool parallel = false)
        : site_(site), passes_(Call(site, ":loop", index, range.Begin(), range.End(), range.Step(), parallel).object) {
        if (Call(site, ":repeats", passes_).number) {
            repetition_.emplace(site);
        }
    }

    struct Iterator {
        SymbolicScalar operator*() const { return *index; }
        bool operator!=(std::nullptr_t) const { return index.has_value(); }
        Iterator &operator++() {
            Answer next = Call(loop.site_, ":advance", loop.passes_);
            index = next.IsNone() ? std::nullopt : std::optional<SymbolicScalar>(std::in_place, next);
            return *this;
        }

        const Loop &loop;
        std::optional<SymbolicScalar> index;
    };

    Iterator begin() const { return ++Iterator{*this, std::nullopt}; }
    std::nullptr_t end() const { return nullptr; }

private:
    Site site_;
    Handle passes_;
    std::optional<Lineage::Repetition> repetition_;
};

inline bool Decide(const SymbolicScalar &condition, OPENPTO_SITE) { return Call(site, ":decide", condition).number; }

} // namespace openpto::detail

// FUNCTION(name, {inputs}, {outputs}, {{output, input}, ...}); the later lists are optional.
#define FUNCTION(...)                                                                                                  \
    for (::openpto::detail::Recording openptoRecording(::openpto::detail::Site::Here(), __VA_ARGS__);                  \
         openptoRecording.Next();)

// LOOP(name, type, index, range, unrollList = {}, submitBeforeLoop = false, parallel = false)
#define LOOP(name, type, index, ...)                                                                                   \
    for ([[maybe_unused]] ::npu::tile_fwk::SymbolicScalar index :                                                      \
         ::openpto::detail::Loop(::openpto::detail::Site::Here(), name, type, #index, __VA_ARGS__))

#define IF(...) if (::openpto::detail::Decide((__VA_ARGS__)))
#define ELSE else
