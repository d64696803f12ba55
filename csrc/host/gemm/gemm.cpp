#include "host/gemm/gemm.h"

#include "host/base/simd.h"
#include "host/base/step.h"
#include "host/base/storage.h"
#include "host/gemm/amx/amx_gemm.h"
#include "host/gemm/common/shapes.h"
#include "host/gemm/simd/simd_gemm.h"

namespace pypto {
namespace {

// Scratch for sums is twice the size of L0C, which leaves room to pad each line.
constexpr int64_t kResultBytes = 512 << 10;

thread_local Storage product_results;
thread_local FrozenWeights frozen_in_launch;

// A weight that was frozen into SIMD panels stays on the SIMD path.
bool runs_on_amx(const View& left, const View& right) {
  return amx::is_profitable(left, right) && !find_frozen(frozen_in_launch, right);
}

template <class Sum>
void add_bias(const View& sums, const char* bias) {
  for (int64_t line = 0; line < sums.lines(); ++line) {
    for (int64_t i = 0; i < sums.length(); i += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, sums.length() - i);
      const Sum values = sums.by_columns ? Sum(splat(load_bytes<float>(bias + 4 * line)))
                                         : load_bytes<Sum>(bias + 4 * i, 4 * count);
      store_bytes(sums.at(line, i), load_bytes<Sum>(sums.at(line, i)) + values);
    }
  }
}

// Whether the sums come out column-major. The SIMD path leaves a transposed product as it is, while
// AMX transposes it back as it stores.
bool has_column_major_sums(const Product& product) {
  const View &left = product.left, &right = product.right;
  return is_better_transposed(left, right) && right.is_linear() && !product.accumulates &&
         !suits_gemv(left, right) && !find_frozen(frozen_in_launch, right) &&
         !amx::is_profitable(left, right);
}

// The SIMD path sums along K in shorter chains, which round less, when the left operand is not
// stable and the product is not computed straight into the UBs. An operand is not stable if it was
// computed on chip, if the launch writes to its tensor, or under the simulator. The rule is
// meant for gradients such as attention's, which PyTorch also sums in short chains.
GemmOptions options_for(const Product& product, bool is_for_vector_cores = false) {
  return {product.accumulates, product.left_is_stable, product.right_is_stable,
          !product.left_is_stable && !is_for_vector_cores};
}

// Returns how many of the first rows AMX has computed.
int64_t try_amx(const View& top, const View& bottom, const View& left, const View& right,
                GemmOptions options) {
  if (!runs_on_amx(left, right)) return 0;
  return amx::multiply(
      {top, bottom, options.accumulates}, {left, options.left_is_stable},
      {right, options.right_is_stable, find_frozen(frozen_in_launch, right, true)});
}

// Computes the rows that AMX left, which are those from `done` on. `out` starts at row `first` of
// the product.
void finish_with_simd(const Sums& out, int64_t first, int64_t done, const View& left,
                      const View& right, GemmOptions options) {
  const int64_t skipped = std::max<int64_t>(0, done - first), rows = out.whole.rows - skipped;
  if (rows <= 0) return;
  simd_gemm(out.part(skipped, 0, rows, right.cols), left.part(first + skipped, 0, rows, left.cols),
            right, options, frozen_in_launch);
}

void multiply_into(const View& top, const View& bottom, const Product& product,
                   GemmOptions options) {
  const auto work = [options](const View& upper, const View& lower, const View& left,
                              const View& right) {
    if (const auto frozen = find_frozen(frozen_in_launch, right); frozen && !lower.empty())
      return multiply_frozen({{{upper, upper}, {lower, lower}}}, left, *frozen,
                             options.accumulates);
    const int64_t done = try_amx(upper, lower, left, right, options);
    finish_with_simd({upper, upper}, 0, done, left, right, options);
    finish_with_simd({lower, lower}, upper.rows, done, left, right, options);
  };
  run_step(work, top, bottom, product.left, product.right);
  if (product.bias.empty()) return;
  for (const View& sums : {top, bottom})
    (is_float(sums.dtype) ? add_bias<Floats> : add_bias<Words>)(sums, product.bias.data());
}

// The result of `compute` has its own slot, since copying it out can trigger other deferred
// products.
enum ScratchSlot { kForResults, kForWork, kSlotCount };

char* start_of(ScratchSlot slot) {
  return product_results.reserve(kSlotCount * kResultBytes) + slot * kResultBytes;
}

DataType sum_type(const Product& product) {
  return is_float(product.left.dtype) ? DataType::FP32 : DataType::INT32;
}

View scratch_for(const Product& product, ScratchSlot slot) {
  View sums{nullptr,
            sum_type(product),
            product.left.rows,
            product.right.cols,
            0,
            has_column_major_sums(product)};
  // An odd number of cache lines keeps the lines out of one another's cache sets.
  sums.line_stride = round_up(sums.length(), kCacheLine / 4) | kCacheLine / 4;
  sums.data = start_of(slot);
  return sums;
}

View compute_in(ScratchSlot slot, const Product& product) {
  const View sums = scratch_for(product, slot);
  multiply_into(sums, {}, product, options_for(product));
  return sums;
}

}  // namespace

View compute(const Product& product) { return compute_in(kForResults, product); }

Hull gemm_scratch() { return {start_of(kForResults), start_of(kSlotCount)}; }

void multiply(const View& accumulator, const Product& product) {
  if (has_column_major_sums(product)) return copy(accumulator, compute_in(kForWork, product));
  multiply_into(accumulator, {}, product, options_for(product));
}

bool can_compute_in_place(const Product& product, bool in_halves, DataType target) {
  const bool on_amx = runs_on_amx(product.left, product.right);
  if (target != sum_type(product)) {
    return on_amx && target == DataType::BF16 && product.left.dtype == target &&
           !product.accumulates && product.bias.empty();
  }
  const bool is_frozen = find_frozen(frozen_in_launch, product.right).has_value();
  const bool can_halve = on_amx || can_halve_with_simd(product.left, product.right, is_frozen);
  const bool is_plain =
      product.bias.empty() && (on_amx || !suits_gemv(product.left, product.right));
  // Vectors write whole fractals, and an fp32 or fp16 product may fall back to them.
  const bool is_native =
      product.left.dtype == DataType::BF16 || product.left.dtype == DataType::INT8;
  const bool fits =
      product.right.cols % kFractal == 0 || (on_amx && is_native && product.bias.empty());
  return !product.accumulates && fits && (in_halves ? can_halve : is_plain) &&
         !has_column_major_sums(product);
}

void compute_halves(const View& top, const View& bottom, const Product& product) {
  multiply_into(top, bottom, product, options_for(product, true));
}

void compute_into(const View& target, const Product& product) {
  const auto work = [options = options_for(product)](const View& whole, const View& partial,
                                                     const View& left, const View& right) {
    const int64_t done = try_amx(whole, {}, left, right, options);
    finish_with_simd({partial, whole}, 0, done, left, right, options);
  };
  run_step(work, target, scratch_for(product, kForWork), product.left, product.right);
}

void start_gemms(FrozenWeights frozen) {
  clear_packed_cache();
  amx::clear_packed_cache();
  frozen_in_launch = frozen;
}

}  // namespace pypto
