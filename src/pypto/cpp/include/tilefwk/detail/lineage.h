// Notices a scalar that a LOOP would have to carry. The host runs the body only once, so after
// `total = total + i` the variable holds the effect of one iteration, and reading it is refused.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <vector>

#include "../error.h"

namespace openpto::detail {

// Says which variables a scalar's value was computed from. Each value of a variable has a stamp.
class Lineage {
    struct Body {
        uint64_t start;
        Site site;
        bool isOpen;
    };

public:
    // Lives for as long as the body of a LOOP of several trips is being recorded.
    class Repetition {
    public:
        explicit Repetition(Site site) { Open().push_back(std::make_shared<Body>(Body{Tick(), site, true})); }
        Repetition(const Repetition &) = delete;
        ~Repetition() {
            Open().back()->isOpen = false;
            Open().pop_back();
        }
    };

    Lineage() = default;
    Lineage(const Lineage &other) : uncarried_(other.uncarried_) { DeriveFrom(other); }

    Lineage &operator=(const Lineage &value) {
        if (value.sources_.count(stamp_) && !Open().empty() && stamp_ < Open().back()->start) {
            uncarried_ = Open().back();
        } else if (this != &value) {
            stamp_ = Tick();
            sources_.clear();
            DeriveFrom(value);
            uncarried_ = value.uncarried_;
        }
        return *this;
    }

    // Only values from before the innermost loop can need carrying, so only those are kept.
    void DeriveFrom(const Lineage &other) {
        if (!Open().empty()) {
            sources_.insert(other.sources_.begin(), other.sources_.end());
            if (other.stamp_ < Open().back()->start) {
                sources_.insert(other.stamp_);
            }
        }
    }

    void CheckRead() const {
        if (uncarried_ && !uncarried_->isOpen) {
            throw npu::tile_fwk::Error("this LOOP assigns a SymbolicScalar from its own old value, and it is read "
                                       "afterwards, but a LOOP carries only tensors\n"
                                       "help: keep it in a tensor, with GetTensorData and SetTensorData",
                                       uncarried_->site);
        }
    }

private:
    static uint64_t Tick() {
        static std::atomic<uint64_t> clock{0};
        return ++clock;
    }

    static std::vector<std::shared_ptr<Body>> &Open() {
        static thread_local std::vector<std::shared_ptr<Body>> bodies;
        return bodies;
    }

    uint64_t stamp_ = Tick();
    std::set<uint64_t> sources_;
    std::shared_ptr<const Body> uncarried_; // the loop that should have carried the value
};

} // namespace openpto::detail
