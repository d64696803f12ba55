// Elementwise functions of linear views, for the ops that are built from them.
#pragma once

#include "host/elementwise/map.h"

namespace pypto {

void fill(const View& out, Scalar value);
void apply(op::Unary function, const View& out, Input src);
void apply(op::Binary function, const View& out, Input left, Input right);

}  // namespace pypto
