#include "host/base/step.h"

namespace pypto {

__thread Recorder* recorder = nullptr;

void record(Step step, const View* views, int count, const void* settings, std::size_t bytes) {
  Recorder* const own = std::exchange(recorder, nullptr);
  step(views, settings);
  own->add(step, views, count, settings, bytes);
  if (!own->has_given_up()) recorder = own;
}

void give_up_recording() {
  if (recorder) std::exchange(recorder, nullptr)->give_up();
}

}  // namespace pypto
