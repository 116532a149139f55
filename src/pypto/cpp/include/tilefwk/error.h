// What the front end throws, and the source positions that it carries.
#pragma once

#include <stdexcept>
#include <string>

namespace openpto::detail {

// A line of the user's program. Functions take it last, and default it to their caller's.
class Site {
public:
    static constexpr Site Here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        return Site(Key{}, file, line);
    }

    // Operators cannot take a default argument, so they make do with this thread's latest site.
    static Site &Latest() {
        static thread_local Site site = Here("<unknown>", 0);
        return site;
    }

    const char *file;
    int line;

private:
    // Without it, the offsets `{0, 0}` could be a site too, and make a call ambiguous.
    struct Key {};
    constexpr Site(Key, const char *file, int line) : file(file), line(line) {}
};

} // namespace openpto::detail

#define OPENPTO_SITE ::openpto::detail::Site site = ::openpto::detail::Site::Here()

namespace npu::tile_fwk {

namespace pto_ = ::openpto::detail;

// A refusal. Its text begins with `file:line: `.
class Error : public std::runtime_error {
public:
    Error(const std::string &file, int line, const std::string &message)
        : std::runtime_error(file + ":" + std::to_string(line) + ": " + message), file_(file), line_(line) {}
    explicit Error(const std::string &message, OPENPTO_SITE) : Error(site.file, site.line, message) {}

    const std::string &File() const { return file_; }
    int Line() const { return line_; }

private:
    std::string file_;
    int line_;
};

} // namespace npu::tile_fwk
