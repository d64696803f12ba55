// The product for a left operand with very few rows, where packing would cost more than the sums.
#pragma once

#include "host/view.h"

namespace pypto {

constexpr int64_t kFewRows = 8;

// accumulator (+)= left * right, for unbroken float operands of which `left` is row-major.
void multiply_few_rows(const View& accumulator, const View& left, const View& right,
                       bool accumulates);

}  // namespace pypto
