// Lets Ctrl-C, and any other Python signal handler that raises, stop a launch.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "host/base/types.h"

namespace pypto {

using Task = void (*)(int64_t begin, int64_t end, void* context);

// The functions of torch and Python that the engine calls. targets/host/executable.py mirrors this.
struct Host {
  int (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task, void* context);  // or null
  int (*take_gil)();
  void (*release_gil)(int state);
  int (*check_signals)();
  void (*fetch_error)(void** type, void** value, void** traceback);
};

class Interrupts {
 public:
  explicit Interrupts(const Host& host) : host_(host) {}

  bool is_launching_thread() const { return std::this_thread::get_id() == launching_thread_; }

  // Runs Python's signal handlers at most once per kInterval. Returns whether one has raised an
  // exception, which is then in `error`.
  bool poll() {
    if (has_raised_ || !is_launching_thread()) return has_raised_;
    const auto now = std::chrono::steady_clock::now();
    if (next_check_ == decltype(now){}) next_check_ = now + kInterval;
    if (now < next_check_) return false;
    next_check_ = now + kInterval;
    const int state = host_.take_gil();
    if (host_.check_signals()) {
      host_.fetch_error(error, error + 1, error + 2);
      has_raised_ = true;
    }
    host_.release_gil(state);
    return has_raised_;
  }

  bool has_raised() const { return has_raised_; }
  void* error[3] = {};

 private:
  static constexpr std::chrono::milliseconds kInterval{50};

  const Host& host_;
  const std::thread::id launching_thread_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_check_{};
  std::atomic<bool> has_raised_{false};
};

}  // namespace pypto
