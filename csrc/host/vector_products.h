// Products in vector registers, cut into passes and bands for the microkernel.
#pragma once

#include "host/frozen.h"
#include "host/view.h"

namespace pypto {

// Sums build up in `partial`, and the last step along K writes them to `whole`. The two are either
// one view or both row-major.
struct Sums {
  View partial, whole;

  Sums part(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {partial.part(row, col, rows, cols), whole.part(row, col, rows, cols)};
  }
  Sums of_pass(bool is_last) const { return {partial, is_last ? whole : partial}; }
};

// All that there is to know of a product, apart from its views.
struct Manner {
  bool accumulates, left_is_stable, right_is_stable, has_short_chains;
};

// Writes whole vectors. Sums that lie by columns take `right` as the operand to broadcast.
void multiply_with_vectors(const Sums& out, const View& left, const View& right, Manner manner,
                           FrozenWeights weights);

// Whether the second half of the rows would find the right operand still in the cache.
bool can_halve_with_vectors(const View& left, const View& right);

void forget_panels();

}  // namespace pypto
