// Keeps recordings, and finds the one for a launch. recording.h says what they are.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "host/core.h"
#include "host/interrupts.h"
#include "host/recording.h"

namespace pypto {

// The memories that one thread's steps can touch.
using Regions = std::vector<Hull>;
Regions regions_of(const Launch& launch, const Block& block);

class Recording {
 public:
  enum State { kSeen, kUnderway, kReady, kRefused };

  ~Recording();

  // What a launch does is decided the second time that its like is seen: it records. The result is
  // then `kUnderway` and the caller's to `finish`, and later it is `kReady`. Otherwise it is null.
  static std::shared_ptr<Recording> find(const Launch& launch);

  bool is_ready() const { return state_ == kReady; }
  void finish(bool has_run_to_the_end);

  // Returns early if an interrupt has raised.
  void play(int64_t block, const Regions& regions, Interrupts& interrupts) const;

 private:
  friend class Recorder;

  std::atomic<State> state_{kSeen};
  std::vector<int64_t> words_;                      // the distinct steps, one after another
  std::vector<std::vector<std::uint32_t>> blocks_;  // where each of a block's steps starts
  int64_t bytes_ = 0;                               // counted against the limit of the process

  // While it is underway.
  std::mutex mutex_;
  std::unordered_map<std::string, std::uint32_t> starts_;
  int64_t step_count_ = 0;
  std::atomic<bool> is_spoilt_{false};
};

// While it lives, this thread's steps are recorded as a block's.
class Recorder {
 public:
  Recorder(Recording& recording, int64_t block, const Regions& regions);
  ~Recorder() { recorder = nullptr; }

  void add(Step step, const View* views, int count, const void* settings, std::size_t bytes);
  void give_up() { recording_.is_spoilt_ = true; }
  bool has_given_up() const { return recording_.is_spoilt_; }

 private:
  int64_t place_of(const View& view);

  Recording& recording_;
  std::vector<std::uint32_t>& steps_;
  const Regions& regions_;
};

}  // namespace pypto
