// The matrix product of two views, into an accumulator in L0C's layout.
#pragma once

#include <vector>

#include "host/frozen.h"
#include "host/view.h"

namespace pypto {

struct Product {
  View left, right;
  bool accumulates;
  // Whether each stays the same for the rest of the launch, and so may stay packed.
  bool left_is_stable = false, right_is_stable = false;
  std::vector<char> bias = {};  // one row of the accumulator's dtype, or empty
  // Null if the product cannot be put off. Otherwise its flag, as skipped.h describes.
  bool* is_needed = nullptr;
};

// A weight stored as [N, K] can be streamed from where it lies, which gives the product transposed.
// That pays if the product, which must then be turned back, is smaller than the weight.
inline bool is_better_turned(const View& left, const View& right) {
  return right.by_columns && left.cols > left.rows &&
         right.cols >= std::min<int64_t>(left.rows, 64);
}

// Writes whole fractals: what lies between the product's edge and theirs is unspecified.
void multiply(const View& accumulator, const Product& product);

// A product that does not accumulate, in whichever layout is quickest. It lasts until the next
// `compute`.
View compute(const Product& product);
Hull room_for_products();  // where this thread's scratch for sums lies

// Whether a product suits `compute_rows`, if it is taken `in_halves`, or else `compute_into`.
// Neither writes outside its views. `bottom` takes the rows that `top` lacks. The second never
// reads its target, since another thread may be storing the same values there.
bool comes_by_rows(const Product& product, bool in_halves, DataType target);
void compute_rows(const View& top, const View& bottom, const Product& product);
void compute_into(const View& target, const Product& product);

// Called by each thread as it joins a launch.
void start_products(FrozenWeights frozen);

}  // namespace pypto
