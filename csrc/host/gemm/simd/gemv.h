// GEMV, and GEMM with so few rows that packing would cost more than the sums.
#pragma once

#include "host/base/view.h"

namespace pypto {

// accumulator (+)= left * right, for operands of which `suits_gemv` holds. The accumulator may be
// column-major if `right` is too and has several columns.
void gemv(const View& accumulator, const View& left, const View& right, bool accumulates);

}  // namespace pypto
