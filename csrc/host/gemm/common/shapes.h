// Which way of multiplying suits a pair of operands.
#pragma once

#include "host/base/view.h"

namespace pypto {

constexpr int kMaxGemvRows = 8;

// Whether the left operand has so few rows that the GEMV loops, which pack nothing, are faster.
inline bool suits_gemv(const View& left, const View& right) {
  const bool has_dots = left.dtype == DataType::INT8 && right.by_columns;
  return left.rows <= kMaxGemvRows && right.is_linear() &&
         (has_dots || (is_float(left.dtype) && !is_minifloat(left.dtype)));
}

// Whether the right operand has so few columns that the transposed product is a faster GEMV.
inline bool suits_transposed_gemv(const View& left, const View& right) {
  // With a shorter K, adding up each dot product's lanes costs more than the GEMM's idle lanes do.
  constexpr int64_t kLeastDepth = 64;
  return right.cols <= 4 && right.rows >= kLeastDepth && left.is_row_major() &&
         left.rows > kMaxGemvRows && suits_gemv(right.transposed(), left.transposed());
}

// A weight stored as [N, K] can be read in place, which gives the transposed product. That pays if
// the product, which must then be transposed back, is smaller than the weight.
inline bool is_better_transposed(const View& left, const View& right) {
  return right.by_columns && left.cols > left.rows &&
         right.cols >= std::min<int64_t>(left.rows, 64);
}

}  // namespace pypto
