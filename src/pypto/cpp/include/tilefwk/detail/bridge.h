// Calls into the compiler. `pypto/cpp/wire.py` describes the messages.
#pragma once

#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#include "process.h"

namespace openpto::detail {

template <class T>
using IfInteger = std::enable_if_t<std::is_integral_v<T>, int>;
template <class T>
using IfNumber = std::enable_if_t<std::is_arithmetic_v<T>, int>;

// A value on its way to the compiler. `Encode` is overloaded beside each type.
struct Message {
    void Add(char tag, int64_t number) {
        bytes += tag;
        bytes.append(reinterpret_cast<const char *>(&number), sizeof number);
    }
    void Add(char tag, const char *data, size_t size) {
        Add(tag, static_cast<int64_t>(size));
        bytes.append(data, size);
    }
    template <class... Items>
    void AddAll(char tag, const Items &...items) {
        Add(tag, sizeof...(items));
        (Encode(*this, items), ...);
    }

    std::string bytes;
};

inline void Encode(Message &out, const Message &value) { out.bytes += value.bytes; }
inline void Encode(Message &out, std::nullptr_t) { out.Add('n', 0); }
inline void Encode(Message &out, const char *text) { out.Add('s', text, std::strlen(text)); }
inline void Encode(Message &out, const std::string &text) { out.Add('s', text.data(), text.size()); }

template <class T, IfNumber<T> = 0>
void Encode(Message &out, T value) {
    if constexpr (std::is_floating_point_v<T>) {
        double wide = static_cast<double>(value);
        int64_t bits;
        std::memcpy(&bits, &wide, sizeof bits);
        out.Add('f', bits);
    } else {
        out.Add(std::is_same_v<T, bool> ? 'b' : std::is_signed_v<T> ? 'i' : 'u', static_cast<int64_t>(value));
    }
}

template <class T>
void Encode(Message &out, const std::vector<T> &items) {
    out.Add('l', static_cast<int64_t>(items.size()));
    for (const T &item : items) {
        Encode(out, item);
    }
}

template <class... Items>
Message Tagged(char tag, const Items &...items) {
    Message out;
    out.AddAll(tag, items...);
    return out;
}

template <class T>
Message Keyword(const char *name, const T &value) {
    return Tagged('k', name, value);
}

// Keeps one of the compiler's objects alive.
struct Object {
    explicit Object(int64_t id) : id(id) {}
    Object(const Object &) = delete;
    Object &operator=(const Object &) = delete;
    inline ~Object();

    const int64_t id;
};
using Handle = std::shared_ptr<const Object>;

inline void Encode(Message &out, const Handle &handle) { out.Add(handle ? 'o' : 'n', handle ? handle->id : 0); }

// A value that has come back.
struct Answer {
    explicit Answer(const char *&cursor) : tag(*cursor++) {
        std::memcpy(&number, cursor, sizeof number);
        cursor += sizeof number;
        if (tag == 's' || tag == 'x') {
            text.assign(cursor, static_cast<size_t>(number));
            cursor += number;
        } else if (tag == 'o') {
            object = std::make_shared<Object>(number);
        } else if (tag == 'l') {
            while (static_cast<int64_t>(items.size()) < number) {
                items.emplace_back(cursor);
            }
        }
    }

    const Answer &operator[](size_t position) const { return items.at(position); }
    bool IsNone() const { return tag == 'n'; }
    std::vector<int64_t> Integers() const {
        std::vector<int64_t> numbers;
        for (const Answer &item : items) {
            numbers.push_back(item.number);
        }
        return numbers;
    }

    char tag;
    int64_t number = 0;
    std::string text;
    Handle object;
    std::vector<Answer> items;
};

class Bridge {
public:
    // Never destroyed: tensors with static storage may outlive anything.
    static Bridge &Get() {
        static Bridge *bridge = new Bridge;
        return *bridge;
    }

    Answer Ask(Site site, bool isExact, const char *name, const Message &arguments) {
        std::lock_guard<std::recursive_mutex> hold(turn);
        Site::Latest() = site;
        Message request = Tagged('l', site.file, site.line, isExact, name, TakeReleased());
        std::string bytes = process_.Exchange(request.bytes + arguments.bytes, site);
        const char *cursor = bytes.data();
        Answer answer(cursor);
        if (answer.items.size() > 1) {
            throw npu::tile_fwk::Error(answer[0].text, static_cast<int>(answer[1].number), answer[2].text);
        }
        return std::move(answer.items[0]);
    }

    void Release(int64_t id) {
        std::lock_guard<std::mutex> hold(releasing_);
        released_.push_back(id);
    }

    pid_t CompilerId() const { return process_.Id(); }

    std::recursive_mutex turn; // held for a call, and for the whole of a FUNCTION

private:
    std::vector<int64_t> TakeReleased() {
        std::lock_guard<std::mutex> hold(releasing_);
        return std::exchange(released_, {});
    }

    Process process_;
    std::mutex releasing_;
    std::vector<int64_t> released_;
};

Object::~Object() { Bridge::Get().Release(id); }

// Calls `pypto.name`, the `.member` of the first argument, or a `:request` of the bridge's own.
template <class... Arguments>
Answer Call(Site site, const char *name, const Arguments &...arguments) {
    return Bridge::Get().Ask(site, true, name, Tagged('l', arguments...));
}

// The same from an operator, which does not know its line.
template <class... Arguments>
Answer CallNearby(const char *name, const Arguments &...arguments) {
    return Bridge::Get().Ask(Site::Latest(), false, name, Tagged('l', arguments...));
}

} // namespace openpto::detail
