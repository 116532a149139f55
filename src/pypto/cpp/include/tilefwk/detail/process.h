// The compiler's process: a child that we talk to over a socket. It ends when the socket closes.
#pragma once

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "../error.h"

#ifndef OPENPTO_PYTHON
#define OPENPTO_PYTHON "python3"
#endif

extern char **environ;

namespace openpto::detail {

class Process {
public:
    // Sends one message and gives the answer. Starts the compiler if this process has none.
    std::string Exchange(const std::string &request, Site site) {
        if (owner_ != getpid()) {
            Start(site);
        }
        uint64_t size = request.size();
        Send(&size, sizeof size, site);
        Send(request.data(), size, site);
        Receive(&size, sizeof size, site);
        std::string answer(size, '\0');
        Receive(answer.data(), size, site);
        return answer;
    }

    // 0 if none is running.
    pid_t Id() const { return owner_ == getpid() ? child_ : 0; }

private:
    static constexpr char GREETING[] = "openpto1"; // the last character is the protocol's version
    static constexpr int START_MILLISECONDS = 120'000;

    void Start(Site site) {
        if (socket_ >= 0) {
            close(socket_); // the compiler of the process that forked this one
            socket_ = -1;
        }
        const char *chosen = std::getenv("OPENPTO_PYTHON");
        python_ = chosen && *chosen ? chosen : OPENPTO_PYTHON;
        if (int code = Spawn()) {
            throw npu::tile_fwk::Error("cannot start " + Name() + ": " + std::strerror(code) + Help(), site);
        }
        greeted_ = false;
        pollfd ready{socket_, POLLIN, 0};
        int count;
        while ((count = poll(&ready, 1, START_MILLISECONDS)) < 0 && errno == EINTR) {
        }
        if (count <= 0) {
            Fail("did not answer in two minutes", site);
        }
        char greeting[sizeof GREETING] = {};
        Receive(greeting, sizeof GREETING - 1, site);
        if (std::strcmp(greeting, GREETING) != 0) {
            Fail("belongs to another version of OpenPTO than these headers", site);
        }
        greeted_ = true;
    }

    // Gives an `errno`, or 0.
    int Spawn() {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
            return errno;
        }
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        const char *words[] = {python_.c_str(), "-P", "-m", "pypto.cpp", nullptr};
        int code = posix_spawnp(&child_, words[0], &actions, nullptr, const_cast<char **>(words), environ);
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
        if (code) {
            close(ends[0]);
            return code;
        }
        socket_ = ends[0];
        owner_ = getpid();
        return 0;
    }

    void Send(const void *data, size_t size, Site site) {
        for (size_t done = 0; done < size;) {
            done += Moved(send(socket_, static_cast<const char *>(data) + done, size - done, MSG_NOSIGNAL), site);
        }
    }

    void Receive(void *data, size_t size, Site site) {
        for (size_t done = 0; done < size;) {
            done += Moved(recv(socket_, static_cast<char *>(data) + done, size - done, 0), site);
        }
    }

    size_t Moved(ssize_t count, Site site) {
        if (count == 0 || (count < 0 && errno != EINTR)) {
            Fail(greeted_ ? "has died" : "ended while starting", site);
        }
        return count < 0 ? 0 : static_cast<size_t>(count);
    }

    [[noreturn]] void Fail(const std::string &what, Site site) {
        close(socket_);
        if (waitpid(child_, nullptr, WNOHANG) == 0) {
            kill(child_, SIGKILL);
            waitpid(child_, nullptr, 0);
        }
        socket_ = -1;
        owner_ = 0;
        throw npu::tile_fwk::Error(Name() + " " + what + (greeted_ ? "" : Help()), site);
    }

    std::string Name() const { return "the compiler (" + python_ + " -m pypto.cpp)"; }
    static std::string Help() { return "\nhelp: set OPENPTO_PYTHON to a Python that has openpto installed"; }

    std::string python_;
    int socket_ = -1;
    pid_t child_ = 0, owner_ = 0;
    bool greeted_ = false;
};

} // namespace openpto::detail
