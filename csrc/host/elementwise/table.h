// Each dtype's elementwise loops, which part.h installs: see base/dtype_table.h.
#pragma once

#include "host/elementwise/map.h"

namespace pypto {

struct ElementwisePart {
  void (*unary)(op::Unary function, const View& out, Input src);
  void (*binary)(op::Binary function, const View& out, Input left, Input right);
  void (*compare)(const View& bits, op::Compare function, const View& first, Input second);
  void (*select)(const View& out, const View& bits, const View& first, Input second);
  // A sum, maximum or minimum, for floats of 16 and 32 bits only.
  void (*reduce)(const View& out, const View& src, bool by_row, op::Binary function);
};

// This returns true, so that a part can call it to initialize a variable.
bool install(DataType dtype, const ElementwisePart& part);

const ElementwisePart& elementwise_part_for(DataType dtype);

}  // namespace pypto
