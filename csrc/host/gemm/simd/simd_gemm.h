// GEMM in SIMD registers. This layer cuts K into passes and the rows into bands for the
// microkernel.
#pragma once

#include <array>

#include "host/base/view.h"
#include "host/gemm/common/frozen.h"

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

// The sums of the first rows, and those of the rest, which may be none.
using Halves = std::array<Sums, 2>;

// How a GEMM is to run. Short chains of sums along K round less, and are a little slower.
struct GemmOptions {
  bool accumulates, left_is_stable, right_is_stable, has_short_chains;
};

// Writes whole vectors, even past the last column. If `out` is column-major, `left` is packed and
// `right` is broadcast; otherwise it is the other way round.
void simd_gemm(const Sums& out, const View& left, const View& right, GemmOptions options,
               FrozenWeights weights);

// Reads the weight from memory once, for both halves.
void multiply_frozen(const Halves& out, const View& left, FrozenPart right, bool accumulates);

// Whether it pays to compute the rows in two halves, which needs the right operand to be frozen,
// or to stay cached for the second.
bool can_halve_with_simd(const View& left, const View& right, bool is_frozen);

void clear_packed_cache();

}  // namespace pypto
