// The product for a left operand with very few rows, where packing would cost more than the sums.
#pragma once

#include "host/view.h"

namespace pypto {

bool has_few_rows(const View& left, const View& right);
// Whether it pays to take the transposed product, which has few rows.
bool has_few_columns(const View& left, const View& right);

// accumulator (+)= left * right, for operands of which `has_few_rows` holds. The accumulator may
// lie by columns if `right` does and has several.
void multiply_few_rows(const View& accumulator, const View& left, const View& right,
                       bool accumulates);

}  // namespace pypto
