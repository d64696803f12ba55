// Conversion between element types.
#pragma once

#include "host/base/types.h"

namespace pypto {

// `lines` runs of `length` contiguous elements. Strides are in bytes.
struct Runs {
  char* to;
  int64_t to_stride;
  const char* from;
  int64_t from_stride;
  int64_t lines, length;

  // Copies field by field, for the same reason as View's copy constructor.
  PYPTO_INLINE Runs local_copy() const { return {to, to_stride, from, from_stride, lines, length}; }
};

// This type holds every value of every element type exactly.
using Exact = long double;

Exact round_to_whole(Exact value, RoundMode mode);

class Converter {
 public:
  Converter(DataType to, DataType from, RoundMode mode);
  void operator()(const Runs& runs) const { fast_ ? fast_(runs) : convert_slowly(runs); }

 private:
  void convert_slowly(const Runs& runs) const;

  DataType to_, from_;
  RoundMode mode_;
  void (*fast_)(const Runs&) = nullptr;
};

}  // namespace pypto
