// Loops that exist once for each dtype are half of the engine's build, and a program uses few of
// them. So they are libraries of their own, which a kernel links to as targets/host/parts.py says.
// Each installs itself as it is loaded.
#pragma once

#include "host/vector.h"

namespace pypto {

struct ElementwisePart {
  void (*unary)(op::Unary function, const View& out, Input src);
  void (*binary)(op::Binary function, const View& out, Input left, Input right);
  void (*compare)(const View& bits, op::Compare function, const View& first, Input second);
  void (*select)(const View& out, const View& bits, const View& first, Input second);
  // A sum, maximum or minimum, for floats of 16 and 32 bits only.
  void (*reduce)(const View& out, const View& src, bool by_row, op::Binary function);
};

struct MicroTile;
using Microkernel = void (*)(const MicroTile&);

struct ProductsPart {
  const Microkernel* microkernels;
  // As `multiply_few_rows`, for a row-major `left`.
  void (*few_rows)(const View& accumulator, const View& left, const View& right, bool accumulates);
};

// These return true, so that they can initialize a variable.
bool install(DataType dtype, const ElementwisePart& part);
bool install(DataType dtype, const ProductsPart& part);

const ElementwisePart& elementwise_for(DataType dtype);
const ProductsPart& products_for(DataType dtype);

}  // namespace pypto
