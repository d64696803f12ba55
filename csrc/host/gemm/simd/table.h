// Each dtype's GEMM and GEMV loops, which part.h installs: see base/dtype_table.h.
#pragma once

#include "host/base/view.h"

namespace pypto {

struct MicroTile;
using Microkernel = void (*)(const MicroTile&);

struct GemmPart {
  const Microkernel* microkernels;
  // As `gemv`, for a row-major `left`.
  void (*gemv)(const View& accumulator, const View& left, const View& right, bool accumulates);
};

// This returns true, so that a part can call it to initialize a variable.
bool install(DataType dtype, const GemmPart& part);

const GemmPart& gemm_part_for(DataType dtype);

}  // namespace pypto
