// A *step* is one piece of a launch's work on data: a copy, an elementwise loop or a GEMM. The
// engine can record a launch's steps, and play them back for a later launch with the same sizes,
// without the kernel's control flow, checks and bookkeeping (launch/playback.h).
//
// This works for kernels whose control flow depends on no data, and whose ops touch memory only
// inside `run_step`. targets/host/recording.py lists those ops. A recording holds no data, and
// holds each address as an offset into an argument or an on-chip memory.
#pragma once

#include <type_traits>
#include <utility>

#include "host/base/view.h"

namespace pypto {

using Step = void (*)(const View* views, const void* settings);

// Receives the steps of a block that is being recorded. launch/playback.h implements it.
class Recorder {
 public:
  virtual void add(Step step, const View* views, int count, const void* settings,
                   std::size_t bytes) = 0;
  virtual void give_up() = 0;
  virtual bool has_given_up() const = 0;

 protected:
  ~Recorder() = default;
};

// This is null unless the thread is recording, and also while a step runs, so that steps do not
// nest.
extern __thread Recorder* recorder;

// Runs a step, and adds it to the recording. `settings` are plain bytes, with no address of data.
void record(Step step, const View* views, int count, const void* settings, std::size_t bytes);

// An op calls this before it touches memory outside a step.
void give_up_recording();

template <class Work, std::size_t... I>
void record_work(const Work& work, const View* views, std::index_sequence<I...>) {
  static_assert(std::is_trivially_copyable_v<Work> && alignof(Work) <= 8);
  const Step step = [](const View* given, const void* settings) {
    (*static_cast<const Work*>(settings))(given[I]...);
  };
  record(step, views, sizeof...(I), &work, std::is_empty_v<Work> ? 0 : sizeof(Work));
}

// Calls `work(views...)` as one step. `work` must capture by value, and reach all its data through
// the views.
template <class Work, class... Views>
PYPTO_INLINE void run_step(const Work& work, const Views&... views) {
  if (!recorder) return work(views...);
  const View all[] = {views...};
  record_work(work, all, std::index_sequence_for<Views...>{});
}

}  // namespace pypto
