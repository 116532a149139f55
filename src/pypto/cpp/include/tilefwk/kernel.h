// Runs a recorded function on the program's own memory. This header is OpenPTO's, not PyPTO's.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "data_type.h"

namespace openpto {

// Memory for one parameter: dense and row-major. The shape is needed only for several dynamic axes.
class Buffer {
public:
    template <class T>
    Buffer(T *data, size_t count, npu::tile_fwk::Shape shape = {})
        : data_(const_cast<std::remove_const_t<T> *>(data)), bytes_(count * sizeof(T)), shape_(std::move(shape)),
          dtype_(TypeOf<std::remove_const_t<T>>()), isConst_(std::is_const_v<T>) {}
    template <class T>
    Buffer(std::vector<T> &items, npu::tile_fwk::Shape shape = {}) : Buffer(items.data(), items.size(), shape) {}
    template <class T>
    Buffer(const std::vector<T> &items, npu::tile_fwk::Shape shape = {}) : Buffer(items.data(), items.size(), shape) {}

private:
    friend class Kernel;

    // Unsigned and other types stand for raw bits.
    template <class T>
    static npu::tile_fwk::DataType TypeOf() {
        using namespace npu::tile_fwk;
        if (std::is_floating_point_v<T>) {
            return sizeof(T) == 4 ? DT_FP32 : sizeof(T) == 8 ? DT_DOUBLE : DT_BOTTOM;
        }
        return !std::is_signed_v<T> ? DT_BOTTOM : sizeof(T) == 4 ? DT_INT32 : sizeof(T) == 8 ? DT_INT64 : DT_BOTTOM;
    }

    void *data_;
    size_t bytes_;
    npu::tile_fwk::Shape shape_;
    npu::tile_fwk::DataType dtype_;
    bool isConst_;
};

struct Parameter {
    std::string name;
    int64_t id;        // of the `Tensor`
    size_t sharesWith; // the position of the input whose buffer it must be given, or its own
    bool isWritten;
    npu::tile_fwk::DataType dtype;
    int bits;                   // of an element
    npu::tile_fwk::Shape shape; // -1 is dynamic
};

// A recorded function. Copies share their code, and any number of threads may run it at once.
class Kernel {
public:
    // The FUNCTION that was recorded last.
    static Kernel Last(OPENPTO_SITE) { return Kernel(detail::Call(site, ":last")); }

    const std::string &Name() const { return state_->name; }
    const std::vector<Parameter> &Parameters() const { return state_->parameters; }

    // Takes a buffer for each input and then for each output, and returns when they are written.
    // The first call compiles. 0 threads means as many as there are processors.
    void Run(const std::vector<Buffer> &buffers, int threads = 0, OPENPTO_SITE) const {
        std::vector<int64_t> words = Words(buffers, site);
        for (Variant *variant = state_->variants; variant; variant = variant->next) {
            if (Launch(*variant, words, threads, site)) {
                return;
            }
        }
        detail::Answer library = detail::Call(site, ".load", state_->recorded, words);
        if (library.IsNone()) {
            RunInCompiler(buffers, words, site);
        } else if (!Launch(Open(library[0].text, library[1].text, site), words, threads, site)) {
            throw Error("native code disagrees about which buffers overlap", site);
        }
    }

    // Writes `<stem>.o` and `<stem>.h`, as `openpto export` does.
    void Export(const std::string &stem, const std::string &target = "native", OPENPTO_SITE) const {
        detail::Call(site, ".export", state_->recorded, stem, target);
    }

private:
    using Error = npu::tile_fwk::Error;
    using Site = detail::Site;
    enum Status { OK, BAD_ARGUMENT, OVERLAP, UNSUPPORTED_CPU, OUT_OF_MEMORY, OUT_OF_RANGE }; // as in an exported header
    static constexpr size_t FAULT_WORDS = 3; // native code leaves a failed check in these, after its arguments

    // Native code for one pattern of overlaps. It is never unloaded, since workers sleep in it.
    struct Variant {
        int (*entry)(int64_t *words, int threads);
        Variant *next;
    };

    struct State {
        ~State() {
            for (Variant *variant = variants; variant;) {
                delete std::exchange(variant, variant->next);
            }
        }

        detail::Handle recorded;
        std::string name;
        std::vector<Parameter> parameters;
        std::atomic<Variant *> variants{nullptr};
    };

    explicit Kernel(const detail::Answer &answer) : state_(std::make_shared<State>()) {
        state_->recorded = answer[0].object;
        state_->name = answer[1].text;
        for (const detail::Answer &row : answer[2].items) {
            state_->parameters.push_back({row[0].text, row[1].number, static_cast<size_t>(row[2].number),
                                          row[3].number != 0, static_cast<npu::tile_fwk::DataType>(row[4].number),
                                          static_cast<int>(row[5].number), row[6].Integers()});
        }
    }

    // The address of each buffer, and then the size of each dynamic axis.
    std::vector<int64_t> Words(const std::vector<Buffer> &buffers, Site site) const {
        const std::vector<Parameter> &parameters = Parameters();
        if (buffers.size() != parameters.size()) {
            throw Error(Name() + " has " + std::to_string(parameters.size()) + " parameters, but got " +
                            std::to_string(buffers.size()) + " buffers",
                        site);
        }
        std::vector<int64_t> words;
        words.reserve(4 * buffers.size() + FAULT_WORDS);
        for (const Buffer &buffer : buffers) {
            words.push_back(reinterpret_cast<int64_t>(buffer.data_));
        }
        for (size_t k = 0; k < buffers.size(); ++k) {
            const char *problem = words[k] != words[parameters[k].sharesWith]
                                      ? "is not the memory of the input that it is paired with"
                                      : Measure(parameters[k], buffers[k], words);
            if (problem) {
                throw Error("buffer " + std::to_string(k) + " of " + Name() + ", " + std::to_string(buffers[k].bytes_) +
                                " bytes for " + parameters[k].name + Text(parameters[k].shape) + ", " + problem,
                            site);
            }
        }
        return words;
    }

    // Appends the buffer's dynamic sizes, or says what is wrong with it.
    static const char *Measure(const Parameter &parameter, const Buffer &buffer, std::vector<int64_t> &sizes) {
        const auto &declared = parameter.shape, &given = buffer.shape_;
        if (buffer.dtype_ != npu::tile_fwk::DT_BOTTOM && buffer.dtype_ != parameter.dtype) {
            return "has another data type";
        }
        if (buffer.isConst_ && parameter.isWritten) {
            return "is const, but the kernel writes it";
        }
        if (buffer.bytes_ &&
            (!buffer.data_ || reinterpret_cast<uintptr_t>(buffer.data_) % ((parameter.bits + 7) / 8))) {
            return "is null, or not aligned to its elements";
        }
        if (!given.empty() && given.size() != declared.size()) {
            return "has another shape";
        }
        long double bits = parameter.bits; // cannot overflow
        size_t unknown = 0;
        for (size_t axis = 0; axis < declared.size(); ++axis) {
            int64_t size = given.empty() ? declared[axis] : given[axis];
            if (!given.empty() && (size < 0 || (declared[axis] >= 0 && size != declared[axis]))) {
                return "has another shape";
            }
            if (declared[axis] < 0) {
                sizes.push_back(size);
            }
            if (size >= 0) {
                bits *= size;
            } else if (std::exchange(unknown, sizes.size())) {
                return "needs its shape, since several axes are dynamic";
            }
        }
        if (unknown) {
            bits *= sizes[unknown - 1] = bits ? static_cast<int64_t>(8.0L * buffer.bytes_ / bits) : 0;
        }
        if (parameter.bits == 4 && declared.back() < 0) {
            sizes.push_back(sizes.back() / 2); // the bytes in a row
        }
        return bits == 8.0L * buffer.bytes_ ? nullptr : "has another size";
    }

    static std::string Text(const npu::tile_fwk::Shape &shape) {
        std::string text;
        for (int64_t size : shape) {
            text += (text.empty() ? "" : ", ") + std::to_string(size);
        }
        return "[" + text + "]";
    }

    // False, with nothing done, if the buffers overlap in another pattern.
    bool Launch(const Variant &variant, std::vector<int64_t> &words, int threads, Site site) const {
        const size_t count = words.size();
        words.resize(count + FAULT_WORDS);
        int status = variant.entry(words.data(), threads);
        if (status == OUT_OF_RANGE) {
            detail::Call(site, ".fail", state_->recorded, std::vector<int64_t>(words.begin() + count, words.end()));
        }
        words.resize(count);
        if (status != OK && status != OVERLAP) {
            const char *text = status == OUT_OF_MEMORY     ? " is out of memory"
                               : status == UNSUPPORTED_CPU ? " needs instructions that this processor lacks"
                                                           : " got a negative thread count, or too long an axis";
            throw Error(Name() + text, site);
        }
        return status == OK;
    }

    const Variant &Open(const std::string &path, const std::string &symbol, Site site) const {
        void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL); // global, to share one thread pool
        void *entry = library ? dlsym(library, symbol.c_str()) : nullptr;
        unlink(path.c_str());
        if (!entry) {
            throw Error(std::string("cannot load the compiled kernel: ") + dlerror(), site);
        }
        auto *variant = new Variant{reinterpret_cast<decltype(Variant::entry)>(entry), state_->variants};
        while (!state_->variants.compare_exchange_weak(variant->next, variant)) {
        }
        return *variant;
    }

    // For the interpreter, and for kernels that call the host.
    void RunInCompiler(const std::vector<Buffer> &buffers, const std::vector<int64_t> &words, Site site) const {
        std::vector<detail::Message> contents(buffers.size());
        for (size_t k = 0; k < buffers.size(); ++k) {
            contents[k].Add('x', static_cast<const char *>(buffers[k].data_), buffers[k].bytes_);
        }
        detail::Answer results = detail::Call(site, ".run", state_->recorded, words, contents);
        for (size_t k = 0; k < buffers.size(); ++k) {
            if (Parameters()[k].isWritten) {
                results[k].text.copy(static_cast<char *>(buffers[k].data_), buffers[k].bytes_);
            }
        }
    }

    std::shared_ptr<State> state_;
};

} // namespace openpto
