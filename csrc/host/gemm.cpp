#include "host/gemm.h"

#include <functional>

#include "host/few_rows.h"
#include "host/functions.h"
#include "host/kept.h"
#include "host/lookahead.h"
#include "host/microkernel.h"
#include "host/pack.h"
#include "host/recording.h"

namespace pypto {
namespace {

// One call of the microkernel. A longer chain of sums would round worse than PyTorch does.
constexpr int64_t kDepthWords = 256;
// The packed operand is taken in passes along K that leave room to spare in the L2 cache.
constexpr int64_t kPassBytes = 256 << 10;
// Rows that need converting are taken in bands: whole register blocks, and whole squares.
constexpr int64_t kBandRows = 48;
// Twice L0C, which leaves room to pad each line.
constexpr int64_t kResultBytes = 512 << 10;

struct Workspace {
  Storage result, panels, scratch;
  KeptPanels kept;
  Lookahead lookahead;
  FrozenWeights frozen;
};

// Inlined, this would ask the dynamic loader for the address at each use.
__attribute__((noinline)) Workspace& workspace() {
  thread_local Workspace own;
  return own;
}

const Microkernels& microkernels_for(DataType dtype) {
  switch (compute_type(dtype)) {
    case DataType::BF16:
      return kMicrokernels<Bf16Pairs>;
    case DataType::FP32:
      return kMicrokernels<FloatWords>;
    default:
      return kMicrokernels<Int8Quads>;
  }
}

int64_t vectors_in_panel(int64_t lanes) { return (next_panel_lanes(lanes) + kLanes - 1) / kLanes; }

std::uint32_t find_excess(const View& rows, int64_t row) {
  Words sums = {};
  for (int64_t k = 0, run = 0; k < rows.cols; k += run) {
    run = rows.run(k);
    const char* const words = rows.at(row, k);
    for_each_vector<kLanes>(run, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      sums = Int8Quads::step(sums, Words{} + kPlus128, load_bytes<Words>(words + 4 * i, 4 * count));
    });
  }
  return fold<kLanes>(sums, std::plus<Words>())[0];
}

// Sums build up in `partial`, and the last step along K writes them to `whole`. The two are either
// one view or both row-major.
struct Sums {
  View partial, whole;

  Sums part(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {partial.part(row, col, rows, cols), whole.part(row, col, rows, cols)};
  }
  Sums of_pass(bool is_last) const { return {partial, is_last ? whole : partial}; }
};

// With `is_even`, `sums` is within one panel, and its lines are whole however few lanes are used.
void multiply_pass(const Sums& sums, const View& rows, const char* panels, DataType dtype,
                   bool accumulates, bool is_even = false) {
  const Microkernels& kernels = microkernels_for(dtype);
  Lookahead& lookahead = workspace().lookahead;
  const View& out = sums.partial;
  const int64_t depth = rows.cols, lanes = out.cols, whole_row_bytes = sums.whole.line_bytes();
  const int64_t step = is_float(dtype) ? kDepthWords : depth;
  const bool has_excess = compute_type(dtype) == DataType::INT8;
  MicroTile tile{};
  tile.row_bytes = rows.line_bytes();
  tile.group_bytes = rows.at(0, kGroupWords) - rows.at(0, 0);
  tile.earlier_row_bytes = out.line_bytes();
  tile.out_fractal_bytes = out.at(0, kFractal) - out.at(0, 0);
  tile.panel_bytes = 4 * kPanelLanes * depth;
  const int64_t full_panels =
      kPanelLanes < kFractal ? 1 : std::max<int64_t>(1, full_panel_count(lanes));
  const char *const first = rows.at(0, 0), *const beyond = rows.at(0, depth);
  const int64_t step_bytes = rows.at(0, step) - first;
  char *const corner = out.at(0, 0), *const whole_corner = sums.whole.at(0, 0);

  for (int64_t row = 0; row < rows.rows; row += kRows) {
    const int64_t count = std::min<int64_t>(kRows, rows.rows - row);
    const Microkernel* const by_width = &kernels[(count - 1) * kVectors];
    for (int r = 0; has_excess && r < count; ++r) tile.excess[r] = find_excess(rows, row + r);
    char* const partial_row = corner + row * tile.earlier_row_bytes;
    tile.rows = first + row * tile.row_bytes;
    tile.upcoming = row + kRows < rows.rows ? tile.rows + kRows * tile.row_bytes : beyond;
    for (int64_t k = 0; k < depth;
         k += step, tile.rows += step_bytes, tile.upcoming += step_bytes) {
      tile.depth = std::min(step, depth - k);
      const bool is_last = k + step >= depth;
      char* const out_row = is_last ? whole_corner + row * whole_row_bytes : partial_row;
      tile.out_row_bytes = is_last ? whole_row_bytes : tile.earlier_row_bytes;
      for (int64_t lane = 0; lane < lanes;
           lane += tile.panel_count * next_panel_lanes(lanes - lane)) {
        tile.panel_count = lane ? 1 : full_panels;
        const int64_t vectors = vectors_in_panel(lanes - lane);
        tile.panel_line_bytes = (is_even ? kVectors : vectors) * kVectorBytes;
        tile.panel = panels + 4 * lane * depth + k * tile.panel_line_bytes;
        const int64_t offset = lane / kFractal * tile.out_fractal_bytes + lane % kFractal * 4;
        tile.out = out_row + offset;
        tile.earlier = accumulates || k > 0 ? partial_row + offset : nullptr;
        tile.later = lookahead.take(tile.panel_count * later_count(tile.depth));
        by_width[vectors - 1](tile);
      }
    }
  }
}

// The part of an operand that the pass after the one at `k` reads. After the last, the next product
// is likely to take the lines that follow this one's.
View next_pass(const View& operand, int64_t k, int64_t step) {
  const int64_t rows = operand.rows, cols = operand.cols;
  if (k + step < cols) return operand.part(0, k + step, rows, std::min(step, cols - k - step));
  return operand.by_columns ? operand.part(0, cols, rows, std::min(step, cols))
                            : operand.part(rows, 0, rows, std::min(step, cols));
}

View some_lines(const View& view, int64_t first, int64_t count) {
  return view.by_columns ? view.part(0, first, view.rows, count)
                         : view.part(first, 0, count, view.cols);
}

// Rows that lie whole pages apart share their cache sets. Narrow panels read them again so often
// that a copy pays.
bool is_worth_spreading(const View& rows, int64_t lanes) {
  return kVectorBytes < 64 && rows.line_bytes() % 4096 == 0 && lanes >= 64;
}

// One pass. `next_rows` and `next_vectors` are fetched meanwhile.
void multiply_in_bands(const Sums& out, const View& rows, const char* panels, bool accumulates,
                       const View& next_rows, const View& next_vectors) {
  Workspace& space = workspace();
  const int64_t lanes = out.whole.cols;
  const bool converts = !has_word_rows(rows) || is_worth_spreading(rows, lanes);
  const int64_t band = converts ? kBandRows : rows.rows;
  for (int64_t row = 0; row < rows.rows; row += band) {
    const int64_t count = std::min(band, rows.rows - row), left = rows.rows - row - count;
    // With nothing new to fetch, what an earlier product had no time for is still of use.
    if (converts || !next_vectors.empty()) space.lookahead.clear();
    if (converts) {
      space.lookahead.add(
          left ? rows.part(row + count, 0, std::min(band, left), rows.cols)
               : next_rows.part(0, 0, std::min(band, next_rows.rows), next_rows.cols));
    }
    const int64_t first = next_vectors.lines() * row / rows.rows;
    const int64_t end = next_vectors.lines() * (row + count) / rows.rows;
    space.lookahead.add(some_lines(next_vectors, first, end - first));
    const View part = rows.part(row, 0, count, rows.cols);
    multiply_pass(out.part(row, 0, count, lanes),
                  (converts ? copy_word_rows : as_word_rows)(part, space.scratch), panels,
                  rows.dtype, accumulates);
  }
}

// out (+)= broadcast * vectors^T, where both have K as their columns.
void multiply_packed(const Sums& out, const View& broadcast, const View& vectors, bool accumulates,
                     bool is_stable) {
  Workspace& space = workspace();
  const int64_t depth = kDepthWords * elements_per_word(vectors.dtype);
  const int64_t depth_bytes = packed_bytes(vectors.part(0, 0, vectors.rows, depth));
  const int64_t step = depth * std::max<int64_t>(1, kPassBytes / depth_bytes);
  const int64_t bytes = packed_bytes(vectors), pass_bytes = step / depth * depth_bytes;
  const bool keeps = is_stable && bytes <= KeptPanels::kMaxBytes;
  const auto [start, is_packed] = keeps ? space.kept.find(vectors, bytes)
                                        : KeptPanels::Room{space.panels.reserve(pass_bytes), false};

  for (int64_t k = 0, offset = 0; k < vectors.cols; k += step, offset += keeps * pass_bytes) {
    const int64_t count = std::min(step, vectors.cols - k);
    View next_vectors;
    if (!is_packed) {
      pack_panels(start + offset, vectors.part(0, k, vectors.rows, count), space.scratch);
      if (k + step < vectors.cols || bytes < kPassBytes) next_vectors = next_pass(vectors, k, step);
    } else if (bytes > 2 * kPassBytes) {
      const int64_t next = offset + pass_bytes < bytes ? offset + pass_bytes : 0;
      next_vectors = {start + next, DataType::UINT8,
                      std::min(pass_bytes, bytes - next) / kCacheLine, kCacheLine, kCacheLine};
    }
    multiply_in_bands(out.of_pass(k + count == vectors.cols),
                      broadcast.part(0, k, broadcast.rows, count), start + offset,
                      accumulates || k > 0, next_pass(broadcast, k, step), next_vectors);
  }
}

// The weight comes from memory once, a piece of a panel at a time, while the last is in use.
void multiply_frozen(const Sums& sums, const View& left, FrozenPart right, bool accumulates) {
  Workspace& space = workspace();
  constexpr int64_t kLineBytes = 4 * kPanelLanes;
  const int64_t per_word = elements_per_word(left.dtype), step = kDepthWords * per_word;
  const int64_t depth = round_up(left.cols, per_word) / per_word;
  const int64_t first = right.first_column, end = first + sums.whole.cols;
  const auto piece = [&](int64_t column, int64_t k) {
    return right.panels + (column / kPanelLanes * depth + k / per_word) * kLineBytes;
  };
  for (int64_t k = 0; k < left.cols; k += step) {
    const Sums out = sums.of_pass(k + step >= left.cols);
    const View rows =
        as_word_rows(left.part(0, k, left.rows, std::min(step, left.cols - k)), space.scratch);
    for (int64_t column = first, next = 0; column < end; column = next) {
      next = std::min(end, round_up(column + 1, kPanelLanes));
      const char* const later = next < end             ? piece(next, k)
                                : k + step < left.cols ? piece(first, k + step)
                                                       : piece(end, 0);
      space.lookahead.clear();
      space.lookahead.add({const_cast<char*>(later), DataType::UINT8, 1,
                           std::min(kDepthWords, depth) * kLineBytes});
      multiply_pass(out.part(0, column - first, left.rows, next - column), rows,
                    piece(column, k) + column % kPanelLanes * 4, left.dtype, accumulates || k > 0,
                    true);
    }
  }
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
         left.cols > left.rows && !find_frozen(workspace().frozen, right);
}

void multiply_into(const View& sums, const Product& product) {
  const bool accumulates = product.accumulates;
  const bool left_is_stable = product.left_is_stable, right_is_stable = product.right_is_stable;
  const auto work = [=](const View& out, const View& left, const View& right) {
    if (out.by_columns) {
      multiply_packed({out.transposed(), out.transposed()}, right.transposed(), left, accumulates,
                      left_is_stable);
    } else if (const auto frozen = find_frozen(workspace().frozen, right)) {
      multiply_frozen({out, out}, left, *frozen, accumulates);
    } else if (has_few_rows(left, right)) {
      multiply_few_rows(out, left, right, accumulates);
    } else {
      multiply_packed({out, out}, left, right.transposed(), accumulates, right_is_stable);
    }
  };
  perform(work, sums, product.left, product.right);
  if (product.bias.empty()) return;
  (is_float(sums.dtype) ? add_bias<Floats> : add_bias<Words>)(sums, product.bias.data());
}

// A result of `compute` has a room of its own, since copying it out can set off other products.
enum Room { kForResults, kForWork, kRoomCount };

char* start_of(Room room) {
  return workspace().result.reserve(kRoomCount * kResultBytes) + room * kResultBytes;
}

View scratch_for(const Product& product, Room room) {
  const DataType dtype = is_float(product.left.dtype) ? DataType::FP32 : DataType::INT32;
  View sums{nullptr, dtype, product.left.rows, product.right.cols, 0, comes_by_columns(product)};
  // An odd number of cache lines keeps the lines out of one another's cache sets.
  sums.line_stride = round_up(sums.length(), kWordsPerCacheLine) | kWordsPerCacheLine;
  sums.data = start_of(room);
  return sums;
}

View compute_in(Room room, const Product& product) {
  const View sums = scratch_for(product, room);
  multiply_into(sums, product);
  return sums;
}

}  // namespace

View compute(const Product& product) { return compute_in(kForResults, product); }

Hull room_for_products() { return {start_of(kForResults), start_of(kRoomCount)}; }

void multiply(const View& accumulator, const Product& product) {
  if (comes_by_columns(product)) return copy(accumulator, compute_in(kForWork, product));
  multiply_into(accumulator, product);
}

bool comes_by_rows(const Product& product, bool in_halves) {
  // The second half reads the right operand again, and must find it in the cache.
  const bool is_shallow = packed_bytes(product.right.transposed()) <= 2 * kPassBytes &&
                          (product.left.cols <= kDepthWords || product.left.rows >= 2 * kBandRows);
  const bool is_plain = product.bias.empty() && !has_few_rows(product.left, product.right);
  return !product.accumulates && product.right.cols % kFractal == 0 &&
         (in_halves ? is_shallow : is_plain) && !comes_by_columns(product);
}

void compute_rows(const View& rows, const Product& product, int64_t first) {
  Product part = product;
  part.left = product.left.part(first, 0, rows.rows, product.left.cols);
  if (!rows.empty()) multiply_into(rows, part);
}

void compute_into(const View& target, const Product& product) {
  const bool is_stable = product.right_is_stable;
  const auto work = [=](const View& whole, const View& partial, const View& left,
                        const View& right) {
    if (const auto frozen = find_frozen(workspace().frozen, right))
      return multiply_frozen({partial, whole}, left, *frozen, false);
    multiply_packed({partial, whole}, left, right.transposed(), false, is_stable);
  };
  perform(work, target, scratch_for(product, kForWork), product.left, product.right);
}

void start_products(FrozenWeights frozen) {
  workspace().kept.clear();
  workspace().frozen = frozen;
}

}  // namespace pypto
