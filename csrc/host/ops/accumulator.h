// The ways in which sums leave L0C.
#pragma once

#include "host/chip/core.h"

namespace pypto {

struct Corner {
  int64_t row = 0, col = 0;
};

// Moves sums to `dst` through the fixpipe, and splits them between the vector cores as `mode` says.
void move_from_accumulator(Core& core, const Tile& dst, Corner at, const View& source,
                           AccToVecMode mode, ReluPreMode relu, const Operand& scale);

// A product with a short K costs as much to copy as to compute, so this computes it straight into
// the UBs. Returns false, having done nothing, if it cannot.
bool compute_into_vector_cores(Core& core, const Tile& dst, const Tile& src, AccToVecMode mode);

// Computes a product straight into a tensor, so that the slow writes to main memory overlap the
// multiplies. Returns false, having done nothing, if it cannot.
bool compute_into_tensor(Core& core, const View& target, const Tile& src);

}  // namespace pypto
