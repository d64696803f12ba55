// The product for a left operand with very few rows, where packing would cost more than the sums.
#pragma once

#include "host/view.h"

namespace pypto {

constexpr int64_t kMaxDotRows = 8;

// accumulator (+)= left * columns^T, for row-major float operands whose columns are K.
void multiply_by_dots(const View& accumulator, const View& left, const View& columns,
                      bool accumulates);

}  // namespace pypto
