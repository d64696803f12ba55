// Records the steps of a launch, and plays them back. base/step.h says what a step is.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>

#include "host/base/step.h"
#include "host/chip/core.h"
#include "host/launch/interrupts.h"

namespace pypto {

// The memories that one thread's steps can touch.
using Regions = std::vector<Hull>;
Regions regions_of(const Launch& launch, const Block& block);

// Recorded steps and the keys of launches are both strings of 64-bit words.
inline void append(std::string& words, std::initializer_list<int64_t> more) {
  words.append(reinterpret_cast<const char*>(more.begin()), more.size() * sizeof(int64_t));
}

class Recording {
 public:
  enum State { kNew, kUnderway, kReady, kRefused };

  ~Recording();

  // The size of all the finished recordings in this process.
  static int64_t total_bytes();

  bool is_new() const { return state_ == kNew; }
  bool is_ready() const { return state_ == kReady; }

  // The launch that is recorded calls these. Afterwards the recording is ready, or refused if the
  // launch stopped early or did something that cannot be played back.
  void start(int64_t block_count);
  void finish(bool has_run_to_the_end);

  // Runs one block's steps. Returns early if a signal handler has raised an exception.
  void play(int64_t block, const Regions& regions, Interrupts& interrupts) const;

 private:
  friend class BlockRecorder;

  std::atomic<State> state_{kNew};
  std::vector<int64_t> words_;                      // the distinct steps, one after another
  std::vector<std::vector<std::uint32_t>> blocks_;  // where each of a block's steps starts
  int64_t bytes_ = 0;                               // counted against the limit of the process

  // These are used only while the launch is being recorded.
  std::mutex mutex_;
  std::unordered_map<std::string, std::uint32_t> starts_;
  int64_t step_count_ = 0;
  std::atomic<bool> is_abandoned_{false};
};

// While this object lives, it records the thread's steps as those of one block.
class BlockRecorder final : public Recorder {
 public:
  BlockRecorder(Recording& recording, int64_t block, const Regions& regions);
  ~BlockRecorder() { recorder = nullptr; }

  void add(Step step, const View* views, int count, const void* settings,
           std::size_t bytes) override;
  void give_up() override { recording_.is_abandoned_ = true; }
  bool has_given_up() const override { return recording_.is_abandoned_; }

 private:
  int64_t encode_address(const View& view);

  Recording& recording_;
  std::vector<std::uint32_t>& steps_;
  const Regions& regions_;
};

}  // namespace pypto
