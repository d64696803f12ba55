// The work on data that a launch does, kept so that a like launch can do it again without the
// kernel's control flow, checks and bookkeeping.
//
// That holds for kernels whose course depends on no data, and whose ops all touch memory inside
// `perform`: targets/host/recording.py lists them. No data is kept, and an address is kept as an
// offset into an argument or an on-chip memory.
#pragma once

#include <type_traits>
#include <utility>

#include "host/view.h"

namespace pypto {

class Recorder;

// Null unless this thread is recording, and not in the midst of a step.
extern __thread Recorder* recorder;

using Step = void (*)(const View* views, const void* settings);

// Runs a step, and adds it to the recording. `settings` are plain bytes, with no address of data.
void record(Step step, const View* views, int count, const void* settings, std::size_t bytes);

// For an op that is about to touch memory outside a step.
void give_up_recording();

template <class Work, std::size_t... I>
void record_work(const Work& work, const View* views, std::index_sequence<I...>) {
  static_assert(std::is_trivially_copyable_v<Work> && alignof(Work) <= 8);
  const Step step = [](const View* given, const void* settings) {
    (*static_cast<const Work*>(settings))(given[I]...);
  };
  record(step, views, sizeof...(I), &work, std::is_empty_v<Work> ? 0 : sizeof(Work));
}

// `work(views...)`. It must capture by value, and find all its data through the views.
template <class Work, class... Views>
PYPTO_INLINE void perform(const Work& work, const Views&... views) {
  if (!recorder) return work(views...);
  const View all[] = {views...};
  record_work(work, all, std::index_sequence_for<Views...>{});
}

}  // namespace pypto
