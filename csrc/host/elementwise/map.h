// Maps a function over linear views that share an extent, a dtype and an orientation.
#pragma once

#include "host/abi/kernel.h"
#include "host/base/simd.h"
#include "host/base/view.h"

namespace pypto {

// An operand of an elementwise loop: a view, or for each line one vector that repeats.
class Input {
 public:
  Input(const View& view) : data_(view.data), line_bytes_(view.line_bytes()), mask_(-1) {}
  explicit Input(const char* repeated, int64_t line_bytes = 0)
      : data_(repeated), line_bytes_(line_bytes), mask_(0) {}

  template <class T>
  PYPTO_INLINE const char* at(int64_t line, int64_t position) const {
    return data_ + line * line_bytes_ + (position & mask_) * sizeof(T);
  }

  template <class T>
  PYPTO_INLINE typename Lanes<T>::Value load(int64_t line, int64_t position, int64_t count) const {
    return load_lanes<T>(at<T>(line, position), count);
  }

 private:
  const char* data_;
  int64_t line_bytes_;
  int64_t mask_;
};

template <class T, class Function, class... Inputs>
void map(const View& view, Function function, Inputs... inputs) {
  const int64_t lines = view.lines(), length = view.length(), line_bytes = view.line_bytes();
  char* out = view.data;
  for (int64_t line = 0; line < lines; ++line, out += line_bytes) {
    for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      store_lanes<T>(out + i * sizeof(T), function(inputs.template load<T>(line, i, count)...),
                     count);
    });
  }
}

}  // namespace pypto
