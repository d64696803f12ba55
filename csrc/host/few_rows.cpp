#include "host/few_rows.h"

#include "host/parts.h"
#include "host/storage.h"

namespace pypto {
namespace {

constexpr int kFewRows = 8;

thread_local Storage unbroken_left;

}  // namespace

bool has_few_rows(const View& left, const View& right) {
  const bool has_dots = left.dtype == DataType::INT8 && right.by_columns;
  return left.rows <= kFewRows && right.is_unbroken() &&
         (has_dots || (is_float(left.dtype) && !is_minifloat(left.dtype)));
}

bool has_few_columns(const View& left, const View& right) {
  // Below this depth, adding up a dot product's lanes costs more than idle lanes do.
  constexpr int64_t kLeastDepth = 64;
  return right.cols <= 4 && right.rows >= kLeastDepth && left.is_row_major() &&
         left.rows > kFewRows && has_few_rows(right.transposed(), left.transposed());
}

void multiply_few_rows(const View& accumulator, const View& left, const View& right,
                       bool accumulates) {
  View rows = left;
  if (!left.is_row_major()) {
    rows = {unbroken_left.reserve(left.rows * left.cols * size_of(left.dtype)), left.dtype,
            left.rows, left.cols, left.cols};
    copy(rows, left);
  }
  products_for(left.dtype).few_rows(accumulator, rows, right, accumulates);
}

}  // namespace pypto
