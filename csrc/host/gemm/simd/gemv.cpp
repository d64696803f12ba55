#include "host/gemm/simd/gemv.h"

#include "host/base/storage.h"
#include "host/gemm/simd/table.h"

namespace pypto {
namespace {

thread_local Storage row_major_left;

}  // namespace

void gemv(const View& accumulator, const View& left, const View& right, bool accumulates) {
  View rows = left;
  if (!left.is_row_major()) {
    rows = {row_major_left.reserve(left.rows * left.cols * size_of(left.dtype)), left.dtype,
            left.rows, left.cols, left.cols};
    copy(rows, left);
  }
  gemm_part_for(left.dtype).gemv(accumulator, rows, right, accumulates);
}

}  // namespace pypto
