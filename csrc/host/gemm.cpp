#include "host/gemm.h"

#include "host/amx.h"
#include "host/few_rows.h"
#include "host/recording.h"
#include "host/simd.h"
#include "host/storage.h"
#include "host/vector_products.h"

namespace pypto {
namespace {

// Twice L0C, which leaves room to pad each line.
constexpr int64_t kResultBytes = 512 << 10;

thread_local Storage product_results;
thread_local FrozenWeights frozen_in_launch;

// A weight that was frozen into panels is meant for vectors.
bool runs_on_amx(const View& left, const View& right) {
  return amx::suits(left, right) && !find_frozen(frozen_in_launch, right);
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

// AMX turns a product back as it goes, and vectors do not.
bool comes_by_columns(const Product& product) {
  const View &left = product.left, &right = product.right;
  return is_better_turned(left, right) && right.is_unbroken() && !product.accumulates &&
         !has_few_rows(left, right) && !find_frozen(frozen_in_launch, right) &&
         !amx::suits(left, right);
}

// A block that was computed on chip, and whose product is not for the vector cores, is as a rule
// part of a gradient. PyTorch adds those up in short chains, which round less.
Manner manner_of(const Product& product, bool is_for_vector_cores = false) {
  return {product.accumulates, product.left_is_stable, product.right_is_stable,
          !product.left_is_stable && !is_for_vector_cores};
}

// Returns how many of the first rows are done.
int64_t try_amx(const View& top, const View& bottom, const View& left, const View& right,
                Manner manner) {
  if (!runs_on_amx(left, right)) return 0;
  return amx::multiply({top, bottom, manner.accumulates}, {left, manner.left_is_stable},
                       {right, manner.right_is_stable, find_frozen(frozen_in_launch, right, true)});
}

// Of `out`, which starts at row `first` of the product, the rows from `done` on.
void finish_with_vectors(const Sums& out, int64_t first, int64_t done, const View& left,
                         const View& right, Manner manner) {
  const int64_t skipped = std::max<int64_t>(0, done - first), rows = out.whole.rows - skipped;
  if (rows <= 0) return;
  multiply_with_vectors(out.part(skipped, 0, rows, right.cols),
                        left.part(first + skipped, 0, rows, left.cols), right, manner,
                        frozen_in_launch);
}

void multiply_into(const View& top, const View& bottom, const Product& product, Manner manner) {
  const auto work = [manner](const View& upper, const View& lower, const View& left,
                             const View& right) {
    const int64_t done = try_amx(upper, lower, left, right, manner);
    finish_with_vectors({upper, upper}, 0, done, left, right, manner);
    finish_with_vectors({lower, lower}, upper.rows, done, left, right, manner);
  };
  perform(work, top, bottom, product.left, product.right);
  if (product.bias.empty()) return;
  for (const View& sums : {top, bottom})
    (is_float(sums.dtype) ? add_bias<Floats> : add_bias<Words>)(sums, product.bias.data());
}

// A result of `compute` has a room of its own, since copying it out can set off other products.
enum Room { kForResults, kForWork, kRoomCount };

char* start_of(Room room) {
  return product_results.reserve(kRoomCount * kResultBytes) + room * kResultBytes;
}

DataType sum_type(const Product& product) {
  return is_float(product.left.dtype) ? DataType::FP32 : DataType::INT32;
}

View scratch_for(const Product& product, Room room) {
  View sums{nullptr, sum_type(product),        product.left.rows, product.right.cols,
            0,       comes_by_columns(product)};
  // An odd number of cache lines keeps the lines out of one another's cache sets.
  sums.line_stride = round_up(sums.length(), kCacheLine / 4) | kCacheLine / 4;
  sums.data = start_of(room);
  return sums;
}

View compute_in(Room room, const Product& product) {
  const View sums = scratch_for(product, room);
  multiply_into(sums, {}, product, manner_of(product));
  return sums;
}

}  // namespace

View compute(const Product& product) { return compute_in(kForResults, product); }

Hull room_for_products() { return {start_of(kForResults), start_of(kRoomCount)}; }

void multiply(const View& accumulator, const Product& product) {
  if (comes_by_columns(product)) return copy(accumulator, compute_in(kForWork, product));
  multiply_into(accumulator, {}, product, manner_of(product));
}

bool comes_by_rows(const Product& product, bool in_halves, DataType target) {
  const bool on_amx = runs_on_amx(product.left, product.right);
  if (target != sum_type(product)) {
    return on_amx && target == DataType::BF16 && product.left.dtype == target &&
           !product.accumulates && product.bias.empty();
  }
  const bool can_halve = on_amx || can_halve_with_vectors(product.left, product.right);
  const bool is_plain =
      product.bias.empty() && (on_amx || !has_few_rows(product.left, product.right));
  // Vectors write whole fractals, and an fp32 or fp16 product may fall back to them.
  const bool is_native =
      product.left.dtype == DataType::BF16 || product.left.dtype == DataType::INT8;
  const bool fits =
      product.right.cols % kFractal == 0 || (on_amx && is_native && product.bias.empty());
  return !product.accumulates && fits && (in_halves ? can_halve : is_plain) &&
         !comes_by_columns(product);
}

void compute_rows(const View& top, const View& bottom, const Product& product) {
  multiply_into(top, bottom, product, manner_of(product, true));
}

void compute_into(const View& target, const Product& product) {
  const auto work = [manner = manner_of(product)](const View& whole, const View& partial,
                                                  const View& left, const View& right) {
    const int64_t done = try_amx(whole, {}, left, right, manner);
    finish_with_vectors({partial, whole}, 0, done, left, right, manner);
  };
  perform(work, target, scratch_for(product, kForWork), product.left, product.right);
}

void start_products(FrozenWeights frozen) {
  forget_panels();
  amx::forget_operands();
  frozen_in_launch = frozen;
}

}  // namespace pypto
