// Tensors: parameters, locals and the results of operations.
#pragma once

#include "element.h"
#include "symbolic_scalar.h"

namespace npu::tile_fwk {

// A variable of the kernel. A copy is a new variable, and assignment is Python's `t[:] = value`.
class Tensor {
    using Site = pto_::Site;

public:
    Tensor() : Tensor(pto_::CallNearby("Tensor"), Site::Latest()) {}

    // A size of -1 is dynamic.
    Tensor(DataType dtype, const pto_::Scalars &shape, const std::string &name = "",
           TileOpFormat format = TileOpFormat::TILEOP_ND, OPENPTO_SITE)
        : Tensor(pto_::Call(site, "Tensor", shape, dtype, name, format), site) {}

    Tensor(const Tensor &other, OPENPTO_SITE) : Tensor(pto_::Call(site, ":copy", other), site) {}

    // Stays the same variable, so that a parameter survives the growth of its `std::vector`.
    Tensor(Tensor &&other) noexcept : variable_(other.variable_), site_(other.site_), isMoved_(other.isMoved_) {
        other.isMoved_ = true;
    }

    Tensor(const pto_::Answer &answer, Site site) : variable_(std::make_shared<Variable>(answer.object)), site_(site) {}

    // By value, since the temporary knows the line of the assignment.
    Tensor &operator=(Tensor value) {
        if (std::exchange(isMoved_, false) && variable_.use_count() > 1) {
            // As in `std::swap`: whoever took this variable keeps only its present value.
            auto snapshot = pto_::Call(value.site_, ":copy", *this).object;
            variable_ = std::make_shared<Variable>(std::exchange(variable_->object, snapshot));
        }
        pto_::Call(value.site_, ":assign", *this, value);
        return *this;
    }

    const Shape &GetShape(OPENPTO_SITE) const {
        Shape shape = pto_::Call(site, ":shape", *this).Integers();
        std::lock_guard<std::recursive_mutex> hold(pto_::Bridge::Get().turn);
        if (shape != variable_->shape) {
            variable_->shape = shape;
        }
        return variable_->shape;
    }

    int64_t GetShape(int axis, OPENPTO_SITE) const { return pto_::Call(site, ":shape", *this, axis).number; }

    std::vector<SymbolicScalar> GetValidShape(OPENPTO_SITE) const {
        auto extents = pto_::Call(site, ".valid_shape", *this).items;
        return std::vector<SymbolicScalar>(extents.begin(), extents.end());
    }

    DataType GetDataType(OPENPTO_SITE) const { return static_cast<DataType>(Ask(site, ".dtype").number); }
    uint64_t Dim(OPENPTO_SITE) const { return static_cast<uint64_t>(Ask(site, ".dim").number); }
    TileOpFormat Format(OPENPTO_SITE) const { return static_cast<TileOpFormat>(Ask(site, ".format").number); }
    std::string GetName(OPENPTO_SITE) const { return Ask(site, ".name").text; }
    bool IsEmpty(OPENPTO_SITE) const { return Ask(site, ".is_empty").number; }
    int64_t Id(OPENPTO_SITE) const { return Ask(site, ".id").number; }

    void SetName(const std::string &name, OPENPTO_SITE) { pto_::Call(site, ".__setattr__", *this, "name", name); }
    void SetCachePolicy(CachePolicy policy, bool value, OPENPTO_SITE) {
        pto_::Call(site, ".set_cache_policy", *this, policy, value);
    }
    bool GetCachePolicy(CachePolicy policy, OPENPTO_SITE) const {
        return pto_::Call(site, ".get_cache_policy", *this, policy).number;
    }

    friend void Encode(pto_::Message &out, const Tensor &tensor) { Encode(out, tensor.variable_->object); }

private:
    struct Variable {
        explicit Variable(pto_::Handle object) : object(std::move(object)) {}
        pto_::Handle object;
        Shape shape; // what `GetShape` refers to
    };

    pto_::Answer Ask(Site site, const char *member) const { return pto_::Call(site, member, *this); }

    std::shared_ptr<Variable> variable_;
    Site site_;
    bool isMoved_ = false;
};

// The size of an axis, which may be dynamic.
inline SymbolicScalar GetInputShape(const Tensor &tensor, int axis, OPENPTO_SITE) {
    return SymbolicScalar(pto_::Call(site, ":size", tensor, axis));
}

// An element of an integer tensor.
inline SymbolicScalar GetTensorData(const Tensor &tensor, const pto_::Scalars &offsets, OPENPTO_SITE) {
    return SymbolicScalar(pto_::Call(site, ":read", tensor, offsets));
}

inline void SetTensorData(const SymbolicScalar &value, const pto_::Scalars &offsets, Tensor &tensor, OPENPTO_SITE) {
    pto_::Call(site, ":write", tensor, offsets, value);
}

} // namespace npu::tile_fwk

namespace openpto::detail {

using npu::tile_fwk::Tensor;

// A list that refers to tensors, where a `std::vector` would make new variables.
struct Tensors : Message {
    struct Item {
        Item(const Tensor &tensor) : tensor(tensor) {}
        operator const Tensor &() const { return tensor; }
        const Tensor &tensor;
    };

    Tensors() { Add('l', 0); }
    Tensors(std::initializer_list<Item> items) { Fill(items); }
    template <class T>
    Tensors(const std::vector<T> &items) {
        Fill(items);
    }

private:
    template <class Items>
    void Fill(const Items &items) {
        Add('l', static_cast<int64_t>(items.size()));
        for (const Tensor &item : items) {
            Encode(*this, item);
        }
    }
};

} // namespace openpto::detail
