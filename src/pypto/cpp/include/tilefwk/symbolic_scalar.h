// Integers whose value may be known only at run time.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "data_type.h"
#include "detail/lineage.h"

namespace npu::tile_fwk {

// A 64-bit integer expression. `/` and `%` round toward zero.
class SymbolicScalar {
public:
    SymbolicScalar() = default;
    template <class T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
    SymbolicScalar(T value) : constant_(static_cast<int64_t>(value)) {}
    explicit SymbolicScalar(const std::string &name, OPENPTO_SITE)
        : SymbolicScalar(pto_::Call(site, "SymbolicScalar", name)) {}
    SymbolicScalar(const std::string &name, int64_t value, OPENPTO_SITE)
        : SymbolicScalar(pto_::Call(site, "SymbolicScalar", name, value)) {}
    explicit SymbolicScalar(const pto_::Answer &answer) : object_(answer.object), constant_(answer.number) {}

    // Whether the value is known while recording.
    bool ConcreteValid() const { return !object_ || pto_::CallNearby(".is_concrete", *this).number; }

    int64_t Concrete(OPENPTO_SITE) const { return object_ ? pto_::Call(site, ".concrete", *this).number : constant_; }

    operator int() const {
        int64_t value = object_ ? pto_::CallNearby(".concrete", *this).number : constant_;
        if (value != static_cast<int>(value)) {
            throw Error("after this line, " + std::to_string(value) + " does not fit an int\nhelp: use Concrete()",
                        pto_::Site::Latest());
        }
        return static_cast<int>(value);
    }

    SymbolicScalar Min(const SymbolicScalar &other) const { return Apply("min", *this, other); }
    SymbolicScalar Max(const SymbolicScalar &other) const { return Apply("max", *this, other); }
    SymbolicScalar operator+() const { return *this; }
    SymbolicScalar operator-() const { return Apply("neg", *this); }
    SymbolicScalar operator!() const { return Apply("invert", *this); }

    std::string Dump() const { return object_ ? pto_::CallNearby(".__repr__", *this).text : std::to_string(constant_); }

    // With one exact overload for each side, the built-in operators on `int` never compete.
#define OPENPTO_OPERATOR(op, name)                                                                                     \
    friend SymbolicScalar operator op(const SymbolicScalar &a, const SymbolicScalar &b) { return Apply(name, a, b); }  \
    template <class T, pto_::IfNumber<T> = 0>                                                                          \
    friend SymbolicScalar operator op(const SymbolicScalar &a, T b) {                                                  \
        return Apply(name, a, Whole(b));                                                                               \
    }                                                                                                                  \
    template <class T, pto_::IfNumber<T> = 0>                                                                          \
    friend SymbolicScalar operator op(T a, const SymbolicScalar &b) {                                                  \
        return Apply(name, Whole(a), b);                                                                               \
    }
#define OPENPTO_ARITHMETIC(op, assign, name)                                                                           \
    OPENPTO_OPERATOR(op, name)                                                                                         \
    SymbolicScalar &operator assign(const SymbolicScalar &other) { return *this = *this op other; }
    OPENPTO_ARITHMETIC(+, +=, "add")
    OPENPTO_ARITHMETIC(-, -=, "sub")
    OPENPTO_ARITHMETIC(*, *=, "mul")
    OPENPTO_ARITHMETIC(/, /=, "floordiv")
    OPENPTO_ARITHMETIC(%, %=, "mod")
    OPENPTO_OPERATOR(==, "eq")
    OPENPTO_OPERATOR(!=, "ne")
    OPENPTO_OPERATOR(<, "lt")
    OPENPTO_OPERATOR(<=, "le")
    OPENPTO_OPERATOR(>, "gt")
    OPENPTO_OPERATOR(>=, "ge")
    OPENPTO_OPERATOR(&&, "and_")
    OPENPTO_OPERATOR(||, "or_")
#undef OPENPTO_ARITHMETIC
#undef OPENPTO_OPERATOR

    friend void Encode(pto_::Message &out, const SymbolicScalar &scalar) {
        scalar.lineage_.CheckRead();
        out.Add(scalar.object_ ? 'o' : 'i', scalar.constant_);
    }

private:
    template <class... Operands>
    static SymbolicScalar Apply(const char *name, const Operands &...operands) {
        SymbolicScalar result(pto_::CallNearby(":arithmetic", name, operands...));
        (result.lineage_.DeriveFrom(operands.lineage_), ...);
        return result;
    }

    template <class T>
    static SymbolicScalar Whole(T value) {
        static_assert(std::is_integral_v<T>, "a SymbolicScalar combines only with integers");
        return value;
    }

    pto_::Handle object_;
    int64_t constant_ = 0; // or the id of the object
    pto_::Lineage lineage_;
};

} // namespace npu::tile_fwk

namespace openpto::detail {

using npu::tile_fwk::SymbolicScalar;

// A shape or offsets in any spelling. As the only overload, it leaves `{0, 0}` unambiguous.
struct Scalars : std::vector<SymbolicScalar> {
    Scalars() = default;
    Scalars(std::initializer_list<SymbolicScalar> items) : vector(items) {}
    template <class T>
    Scalars(const std::vector<T> &items) : vector(items.begin(), items.end()) {}
};

// Whether one is a scalar, and the other a scalar or an integer.
template <class A, class B>
using IfSymbolic =
    std::enable_if_t<(std::is_same_v<A, SymbolicScalar> && (std::is_integral_v<B> || std::is_same_v<A, B>)) ||
                         (std::is_integral_v<A> && std::is_same_v<B, SymbolicScalar>),
                     SymbolicScalar>;

} // namespace openpto::detail

namespace npu::tile_fwk {

template <class A, class B>
pto_::IfSymbolic<A, B> Min(const A &a, const B &b) {
    return SymbolicScalar(a).Min(b);
}

template <class A, class B>
pto_::IfSymbolic<A, B> Max(const A &a, const B &b) {
    return SymbolicScalar(a).Max(b);
}

template <class A, class B>
pto_::IfSymbolic<A, B> CeilDiv(const A &a, const B &b) {
    return SymbolicScalar(pto_::CallNearby("ceildiv", a, b));
}

} // namespace npu::tile_fwk

// The language puts these into `std`, and programs call them there.
namespace std {

#define OPENPTO_EXTREME(name, Method)                                                                                  \
    inline npu::tile_fwk::SymbolicScalar name(const npu::tile_fwk::SymbolicScalar &a,                                  \
                                              const npu::tile_fwk::SymbolicScalar &b) {                                \
        return a.Method(b);                                                                                            \
    }                                                                                                                  \
    template <class T, openpto::detail::IfInteger<T> = 0>                                                              \
    npu::tile_fwk::SymbolicScalar name(const npu::tile_fwk::SymbolicScalar &a, T b) {                                  \
        return a.Method(b);                                                                                            \
    }                                                                                                                  \
    template <class T, openpto::detail::IfInteger<T> = 0>                                                              \
    npu::tile_fwk::SymbolicScalar name(T a, const npu::tile_fwk::SymbolicScalar &b) {                                  \
        return b.Method(a);                                                                                            \
    }
OPENPTO_EXTREME(min, Min)
OPENPTO_EXTREME(max, Max)
#undef OPENPTO_EXTREME

} // namespace std
