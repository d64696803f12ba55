#include "host/gemm.h"

#include <optional>

#include "host/few_rows.h"
#include "host/microkernel.h"
#include "host/pack.h"

namespace pypto {
namespace {

// One call of the microkernel. A longer chain of sums would round worse than PyTorch does.
constexpr int64_t kDepthWords = 256;
// The packed operand is taken in passes along K that leave room to spare in the L2 cache.
constexpr int64_t kPassBytes = 256 << 10;
constexpr int64_t kMaxKeptBytes = 16 << 20;

struct Workspace {
  Storage result, panels, scratch, excess;
  // The stable operand that this thread packed last. The next output tile usually shares it.
  Storage kept_panels;
  std::optional<View> kept;
};
thread_local Workspace workspace;

const Microkernels& microkernels_for(DataType dtype) {
  switch (compute_type(dtype)) {
    case DataType::BF16:
      return kMicrokernels<Bf16Pairs>;
    case DataType::FP32:
      return kMicrokernels<FloatWords>;
    case DataType::INT8:
      return kMicrokernels<Int8Quads>;
    default:
      return kMicrokernels<IntWords>;
  }
}

int64_t vectors_in_panel(int64_t lanes) { return (next_panel_lanes(lanes) + kLanes - 1) / kLanes; }

// What Int8Quads adds to each lane is what it makes of a row of zeros.
const char* find_excess(const char* panels, int64_t lanes, int64_t depth) {
  static constexpr char kZeros[kBlockBytes] = {};
  char* const excess = workspace.excess.reserve(4 * round_up(lanes, kLanes));
  MicroTile tile{};
  tile.depth = depth;
  tile.rows = tile.upcoming = tile.later_panels = kZeros;
  tile.out_fractal_bytes = 4 * kFractal;
  for (int64_t lane = 0; lane < lanes; lane += next_panel_lanes(lanes - lane)) {
    tile.panel = panels + 4 * lane * depth;
    tile.out = excess + 4 * lane;
    kMicrokernels<Int8Quads>[vectors_in_panel(lanes - lane) - 1](tile);
  }
  return excess;
}

void multiply_pass(const View& out, const View& rows, const char* panels, Hull later_panels,
                   DataType dtype, bool accumulates) {
  const Microkernels& kernels = microkernels_for(dtype);
  const int64_t depth = rows.cols, lanes = out.cols;
  const int64_t step = is_float(dtype) ? kDepthWords : depth;
  const char* const excess =
      compute_type(dtype) == DataType::INT8 ? find_excess(panels, lanes, depth) : nullptr;
  MicroTile tile{};
  tile.row_bytes = rows.line_bytes();
  tile.group_bytes = rows.at(0, kGroupWords) - rows.at(0, 0);
  tile.out_row_bytes = out.line_bytes();
  tile.out_fractal_bytes = out.at(0, kFractal) - out.at(0, 0);

  for (int64_t row = 0; row < rows.rows; row += kRows) {
    const Microkernel* const by_width =
        &kernels[(std::min<int64_t>(kRows, rows.rows - row) - 1) * kVectors];
    for (int64_t k = 0; k < depth; k += step) {
      tile.depth = std::min(step, depth - k);
      tile.accumulates = accumulates || k > 0;
      tile.rows = rows.at(row, k);
      char* const out_row = out.at(row, 0);
      tile.upcoming = row + kRows < rows.rows ? rows.at(row + kRows, k) : rows.at(0, depth + k);
      for (int64_t lane = 0; lane < lanes; lane += next_panel_lanes(lanes - lane)) {
        const int64_t vectors = vectors_in_panel(lanes - lane);
        tile.panel = panels + 4 * lane * depth + k * vectors * kVectorBytes;
        tile.excess = excess ? excess + 4 * lane : nullptr;
        tile.out = out_row + lane / kFractal * tile.out_fractal_bytes;
        tile.later_panels = later_panels.begin < later_panels.end ? later_panels.begin : tile.panel;
        later_panels.begin += tile.depth / kGroupWords * 4 * kWordsPerCacheLine;
        by_width[vectors - 1](tile);
      }
    }
  }
}

// out (+)= broadcast * vectors^T, where both have K as their columns.
void multiply_packed(const View& out, const View& broadcast, const View& vectors,
                     const Product& product) {
  Workspace& space = workspace;
  const int64_t depth = kDepthWords * elements_per_word(vectors.dtype);
  const int64_t depth_bytes = packed_bytes(vectors.part(0, 0, vectors.rows, depth));
  const int64_t step = depth * std::max<int64_t>(1, kPassBytes / depth_bytes);
  const bool keeps = product.operands_are_stable && packed_bytes(vectors) <= kMaxKeptBytes;
  const bool is_packed = keeps && space.kept == vectors;
  if (keeps) space.kept.reset();
  char* panels = keeps ? space.kept_panels.reserve_unfragmented(packed_bytes(vectors))
                       : space.panels.reserve(step / depth * depth_bytes);
  const char* const start = panels;
  const bool spills = keeps && packed_bytes(vectors) > 2 * kPassBytes;

  for (int64_t k = 0; k < vectors.cols; k += step) {
    const View part = vectors.part(0, k, vectors.rows, std::min(step, vectors.cols - k));
    if (!is_packed) pack_panels(panels, part, space.scratch);
    const View rows = as_word_rows(broadcast.part(0, k, broadcast.rows, part.cols), space.scratch);
    const char* const later = k + step < vectors.cols ? panels + packed_bytes(part) : start;
    const Hull later_panels = {later, later + (spills ? packed_bytes(part) : 0)};
    multiply_pass(out, rows, panels, later_panels, vectors.dtype, product.accumulates || k > 0);
    if (keeps) panels += packed_bytes(part);
  }
  if (keeps) space.kept = vectors;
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

// A weight stored as [N, K] is broadcast from where it lies, which gives the product by columns.
// That pays if the product, which must then be transposed, is smaller than the weight.
bool comes_by_columns(const Product& product) {
  const View &left = product.left, &right = product.right;
  return right.by_columns && right.is_unbroken() && !product.accumulates &&
         !has_few_rows(left, right) && right.cols >= std::min<int64_t>(left.rows, 64) &&
         left.cols > left.rows;
}

void multiply_into(const View& sums, const Product& product) {
  const View &left = product.left, columns = product.right.transposed();
  if (sums.by_columns) {
    multiply_packed(sums.transposed(), columns, left, product);
  } else if (has_few_rows(left, product.right)) {
    multiply_few_rows(sums, left, product.right, product.accumulates);
  } else {
    multiply_packed(sums, left, columns, product);
  }
  if (product.bias.empty()) return;
  (is_float(sums.dtype) ? add_bias<Floats> : add_bias<Words>)(sums, product.bias.data());
}

}  // namespace

View compute(const Product& product) {
  const DataType dtype = is_float(product.left.dtype) ? DataType::FP32 : DataType::INT32;
  View sums{nullptr, dtype, product.left.rows, product.right.cols, 0, comes_by_columns(product)};
  // An odd number of cache lines keeps the lines out of one another's cache sets.
  sums.line_stride = round_up(sums.length(), kWordsPerCacheLine) | kWordsPerCacheLine;
  sums.data = workspace.result.reserve(sums.lines() * sums.line_bytes());
  multiply_into(sums, product);
  return sums;
}

void multiply(const View& accumulator, const Product& product) {
  if (comes_by_columns(product)) return copy(accumulator, compute(product));
  multiply_into(accumulator, product);
}

bool is_shallow(const Product& product) {
  return !product.accumulates && product.left.cols <= kDepthWords &&
         product.right.cols % kFractal == 0 && !comes_by_columns(product);
}

void compute_rows(const View& rows, const Product& product, int64_t first) {
  Product part = product;
  part.left = product.left.part(first, 0, rows.rows, product.left.cols);
  if (!rows.empty()) multiply_into(rows, part);
}

void forget_packed_operands() { workspace.kept.reset(); }

}  // namespace pypto
