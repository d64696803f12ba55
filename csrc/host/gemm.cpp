#include "host/gemm.h"

#include <optional>

#include "host/few_rows.h"
#include "host/microkernel.h"
#include "host/pack.h"

namespace pypto {
namespace {

// One pass of the microkernel. A 256-lane operand this deep fills 256 KiB of the L2 cache.
constexpr int64_t kDepthWords = 256;
constexpr int64_t kMaxKeptBytes = 16 << 20;

// The operand that this thread packed last. The next output tile usually shares it.
struct Workspace {
  Storage panels, scratch;
  std::optional<View> packed;
};
thread_local Workspace workspace;

// Where sums go: fractals of 16 broadcast rows by 16 lanes. Strides are in bytes.
struct Output {
  char* data;
  int64_t row_fractal_bytes, lane_fractal_bytes;

  char* at(int64_t row, int64_t lane) const {
    return data + row / kFractal * row_fractal_bytes + lane / kFractal * lane_fractal_bytes +
           (row % kFractal * kFractal + lane % kFractal) * 4;
  }
};

const Microkernels& microkernels_for(DataType dtype) {
  switch (compute_type(dtype)) {
    case DataType::BF16:
      return kMicrokernels<Bf16Pairs>;
    case DataType::FP32:
      return kMicrokernels<FloatWords>;
    default:
      return kMicrokernels<IntWords>;
  }
}

void multiply_block(const Output& out, const View& rows, const char* panels, int64_t lanes,
                    const Microkernels& kernels, bool accumulates) {
  MicroTile tile{};
  tile.depth = rows.cols;
  tile.row_bytes = rows.line_bytes();
  tile.out_fractal_bytes = out.lane_fractal_bytes;
  tile.accumulates = accumulates;
  for (int64_t row = 0; row < rows.rows; row += kRows) {
    const int64_t row_count = std::min<int64_t>(kRows, rows.rows - row);
    tile.rows = rows.at(row, 0);
    tile.upcoming = row + kRows < rows.rows ? rows.at(row + kRows, 0) : rows.at(0, rows.cols);
    for (int64_t lane = 0; lane < lanes; lane += kPanelLanes) {
      const int64_t vectors = round_up(std::min(kPanelLanes, lanes - lane), kLanes) / kLanes;
      tile.panel = panels + lane * tile.depth * 4;
      for (int64_t r = 0; r < row_count; ++r) tile.out[r] = out.at(row + r, lane);
      kernels[(row_count - 1) * kVectors + vectors - 1](tile);
    }
  }
}

// out (+)= broadcast * vectors^T, where both have K as their columns.
void multiply_packed(const Output& out, const View& broadcast, const View& vectors,
                     const Product& product) {
  Workspace& space = workspace;
  const int64_t step = kDepthWords * elements_per_word(vectors.dtype);
  const int64_t block_bytes = packed_bytes(vectors.part(0, 0, vectors.rows, step));
  const int64_t whole_bytes = block_bytes * (round_up(vectors.cols, step) / step);
  const bool keep = product.operands_are_stable && whole_bytes <= kMaxKeptBytes;
  const bool is_packed = keep && space.packed == vectors;
  space.packed.reset();
  char* panels = space.panels.reserve(keep ? whole_bytes : block_bytes);

  for (int64_t k = 0; k < vectors.cols; k += step) {
    const int64_t depth = std::min(step, vectors.cols - k);
    if (!is_packed) pack_panels(panels, vectors.part(0, k, vectors.rows, depth), space.scratch);
    const View rows = as_word_rows(broadcast.part(0, k, broadcast.rows, depth), space.scratch);
    multiply_block(out, rows, panels, vectors.rows, microkernels_for(vectors.dtype),
                   product.accumulates || k > 0);
    if (keep) panels += block_bytes;
  }
  if (keep) space.packed = vectors;
}

void transpose_fractals(const View& accumulator) {
  constexpr int64_t kLineBytes = kFractal * 4;
  for (int64_t col = 0; col < accumulator.cols; col += kFractal) {
    for (int64_t row = 0; row < accumulator.rows; row += kFractal) {
      char* fractal = accumulator.at(row, col);
      for (int64_t i = 0; i < kFractal; i += kLanes) {
        char* diagonal = fractal + i * kLineBytes + i * 4;
        Square::load_transposed(diagonal, kLineBytes).store(diagonal, kLineBytes);
        for (int64_t j = 0; j < i; j += kLanes) {
          char* lower = fractal + i * kLineBytes + j * 4;
          char* upper = fractal + j * kLineBytes + i * 4;
          const Square saved = Square::load_transposed(lower, kLineBytes);
          Square::load_transposed(upper, kLineBytes).store(lower, kLineBytes);
          saved.store(upper, kLineBytes);
        }
      }
    }
  }
}

template <class Sum>
void add_bias(const View& accumulator, const char* bias) {
  for_each_vector<kLanes>(accumulator.cols, [&](int64_t col, int64_t count) {
    const Sum values = load_bytes<Sum>(bias + 4 * col, 4 * count);
    char* line = accumulator.at(0, col);
    for (int64_t row = 0; row < accumulator.rows; ++row, line += kFractal * 4) {
      store_bytes(line, load_bytes<Sum>(line) + values);
    }
  });
}

}  // namespace

void multiply(const View& accumulator, const Product& product) {
  const View &left = product.left, columns = product.right.transposed();
  const int64_t fractal_bytes = kFractal * kFractal * 4, panel_bytes = accumulator.panel_stride * 4;
  const bool has_whole_fractals = panel_bytes % fractal_bytes == 0;

  if (left.rows <= kFewRows && is_float(left.dtype) && !is_minifloat(left.dtype) &&
      left.is_row_major() && columns.is_unbroken()) {
    multiply_few_rows(accumulator, left, product.right, product.accumulates);
  } else if (columns.is_row_major() && columns.rows >= std::min(left.rows, kPanelLanes) &&
             has_whole_fractals && !product.accumulates) {
    // A weight stored as [N, K] is broadcast from where it lies, which gives the transposed
    // product.
    multiply_packed({accumulator.data, panel_bytes, fractal_bytes}, columns, left, product);
    transpose_fractals(accumulator);
  } else {
    multiply_packed({accumulator.data, fractal_bytes, panel_bytes}, left, columns, product);
  }

  if (product.bias.empty()) return;
  const auto add = is_float(accumulator.dtype) ? add_bias<Floats> : add_bias<Words>;
  add(accumulator, product.bias.data());
}

void forget_packed_operands() { workspace.packed.reset(); }

}  // namespace pypto
