// GEMM on two views. This layer chooses between AMX and SIMD, and the layout of the result.
#pragma once

#include <vector>

#include "host/base/view.h"
#include "host/gemm/common/frozen.h"

namespace pypto {

struct Product {
  View left, right;
  bool accumulates;
  // Whether each operand stays the same for the rest of the launch, and so may stay packed.
  bool left_is_stable = false, right_is_stable = false;
  std::vector<char> bias = {};  // one row of the accumulator's dtype, or empty
};

// Computes into an accumulator in L0C's layout. It writes whole fractals, and the values between
// the product's edge and theirs are unspecified.
void multiply(const View& accumulator, const Product& product);

// Computes a product that does not accumulate into scratch, in whichever layout is fastest. The
// result is valid until the next `compute`.
View compute(const Product& product);
Hull gemm_scratch();  // this thread's scratch for sums

// Whether a product can be computed straight into a row-major destination of dtype `target`: by
// `compute_halves` if `in_halves`, and otherwise by `compute_into`. Neither writes outside its
// views. `bottom` takes the rows that do not fit in `top`. `compute_into` never reads its target,
// since another thread may be storing the same values there.
bool can_compute_in_place(const Product& product, bool in_halves, DataType target);
void compute_halves(const View& top, const View& bottom, const Product& product);
void compute_into(const View& target, const Product& product);

// Each thread calls this as it joins a launch. It drops the operands packed in earlier launches.
void start_gemms(FrozenWeights frozen);

}  // namespace pypto
