#include "host/gemm/simd/simd_gemm.h"

#include <functional>

#include "host/base/lane_fold.h"
#include "host/gemm/common/packed_cache.h"
#include "host/gemm/common/prefetch.h"
#include "host/gemm/common/shapes.h"
#include "host/gemm/simd/gemv.h"
#include "host/gemm/simd/microkernel.h"
#include "host/gemm/simd/pack.h"
#include "host/gemm/simd/table.h"

namespace pypto {
namespace {

// How much of K one call of the microkernel takes. A longer chain of sums would round worse than
// PyTorch does.
constexpr int64_t kDepthWords = 256;
// The packed operand is taken in passes along K that leave room to spare in the L2 cache.
constexpr int64_t kPassBytes = 256 << 10;
// Rows that need converting are taken in bands. This size is a multiple of both the microkernel's
// rows and the side of a transposed square.
constexpr int64_t kBandRows = 48;
// The lines of a frozen weight's panels have the full width, however few lanes are used.
constexpr int64_t kFrozenLineBytes = 4 * kPanelLanes;

struct Workspace {
  Storage panels, scratch;
  PackedCache cache;
  PrefetchQueue prefetch_queue;
};

// If this were inlined, each use would ask the dynamic loader for the thread-local's address.
__attribute__((noinline)) Workspace& workspace() {
  thread_local Workspace own;
  return own;
}

int64_t vectors_in_panel(int64_t lanes) { return (next_panel_lanes(lanes) + kLanes - 1) / kLanes; }

std::uint32_t find_compensation(const View& rows, int64_t row) {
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

void multiply_pass(const Sums& sums, const View& rows, const char* panels, DataType dtype,
                   bool accumulates, int64_t chain) {
  const Microkernel* const kernels = gemm_part_for(dtype).microkernels;
  PrefetchQueue& prefetch_queue = workspace().prefetch_queue;
  const View& out = sums.partial;
  const int64_t depth = rows.cols, lanes = out.cols, whole_row_bytes = sums.whole.line_bytes();
  const int64_t step = is_float(dtype) ? chain : depth;
  const bool compensates = compute_type(dtype) == DataType::INT8;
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
    for (int r = 0; compensates && r < count; ++r)
      tile.compensation[r] = find_compensation(rows, row + r);
    char* const partial_row = corner + row * tile.earlier_row_bytes;
    tile.rows = first + row * tile.row_bytes;
    tile.next_rows = row + kRows < rows.rows ? tile.rows + kRows * tile.row_bytes : beyond;
    for (int64_t k = 0; k < depth;
         k += step, tile.rows += step_bytes, tile.next_rows += step_bytes) {
      tile.depth = std::min(step, depth - k);
      const bool is_last = k + step >= depth;
      char* const out_row = is_last ? whole_corner + row * whole_row_bytes : partial_row;
      tile.out_row_bytes = is_last ? whole_row_bytes : tile.earlier_row_bytes;
      for (int64_t lane = 0; lane < lanes;
           lane += tile.panel_count * next_panel_lanes(lanes - lane)) {
        tile.panel_count = lane ? 1 : full_panels;
        const int64_t vectors = vectors_in_panel(lanes - lane);
        tile.panel_line_bytes = vectors * kVectorBytes;
        tile.panel = panels + 4 * lane * depth + k * tile.panel_line_bytes;
        const int64_t offset = lane / kFractal * tile.out_fractal_bytes + lane % kFractal * 4;
        tile.out = out_row + offset;
        tile.earlier = accumulates || k > 0 ? partial_row + offset : nullptr;
        tile.prefetches = prefetch_queue.take(tile.panel_count * prefetch_count(tile.depth));
        by_width[vectors - 1](tile);
      }
    }
  }
}

// Rows that lie whole pages apart share cache sets. Without AVX-512, panels are narrow and reread
// the rows so often that copying them to another stride pays.
bool has_cache_set_conflicts(const View& rows, int64_t lanes) {
  return kVectorBytes < 64 && rows.line_bytes() % 4096 == 0 && lanes >= 64;
}

// Multiplies one pass along K, and meanwhile prefetches `next_rows` and `next_vectors`.
void multiply_in_bands(const Sums& out, const View& rows, const char* panels, bool accumulates,
                       int64_t chain, const View& next_rows, const View& next_vectors) {
  Workspace& space = workspace();
  const int64_t lanes = out.whole.cols;
  const bool converts = !has_word_rows(rows) || has_cache_set_conflicts(rows, lanes);
  const int64_t band = converts ? kBandRows : rows.rows;
  for (int64_t row = 0; row < rows.rows; row += band) {
    const int64_t count = std::min(band, rows.rows - row);
    // If there is nothing new to prefetch, the queue keeps what an earlier GEMM did not get to.
    if (converts || !next_vectors.empty()) space.prefetch_queue.clear();
    if (converts) space.prefetch_queue.add_next_band(rows, row, band, next_rows);
    space.prefetch_queue.add_share(next_vectors, row, row + count, rows.rows);
    const View part = rows.part(row, 0, count, rows.cols);
    multiply_pass(out.part(row, 0, count, lanes),
                  (converts ? copy_word_rows : as_word_rows)(part, space.scratch), panels,
                  rows.dtype, accumulates, chain);
  }
}

// out (+)= broadcast * vectors^T, where both have K as their columns.
void multiply_packed(const Sums& out, const View& broadcast, const View& vectors, bool accumulates,
                     bool is_stable, int64_t chain) {
  Workspace& space = workspace();
  const int64_t depth = kDepthWords * elements_per_word(vectors.dtype);
  const int64_t depth_bytes = packed_bytes(vectors.part(0, 0, vectors.rows, depth));
  const int64_t step = depth * std::max<int64_t>(1, kPassBytes / depth_bytes);
  const int64_t bytes = packed_bytes(vectors), pass_bytes = step / depth * depth_bytes;
  const bool caches = is_stable && bytes <= PackedCache::kMaxBytes;
  const auto [start, is_packed] = caches
                                      ? space.cache.find(vectors, bytes)
                                      : PackedCache::Entry{space.panels.reserve(pass_bytes), false};

  for (int64_t k = 0, offset = 0; k < vectors.cols; k += step, offset += caches * pass_bytes) {
    const int64_t count = std::min(step, vectors.cols - k);
    View next_vectors;
    if (!is_packed) {
      pack_panels(start + offset, vectors.part(0, k, vectors.rows, count), space.scratch);
      if (k + step < vectors.cols || bytes < kPassBytes) next_vectors = next_pass(vectors, k, step);
    } else if (bytes > 2 * kPassBytes) {
      const int64_t next = offset + pass_bytes < bytes ? offset + pass_bytes : 0;
      next_vectors = as_cache_lines(start + next, std::min(pass_bytes, bytes - next));
    }
    multiply_in_bands(out.of_pass(k + count == vectors.cols),
                      broadcast.part(0, k, broadcast.rows, count), start + offset,
                      accumulates || k > 0, chain, next_pass(broadcast, k, step), next_vectors);
  }
}

// Multiplies by one panel of a frozen weight, over the words of `rows`. All rows take their turn at
// each piece of it, and share the prefetching of the next. After the last piece comes `following`.
void multiply_frozen_panel(const Halves& halves, const View& rows, const char* panel,
                           const char* following, DataType dtype, bool accumulates) {
  // With few rows, memory keeps up only if the next piece fits in the L1 cache too.
  const int64_t piece = rows.rows <= kBandRows ? kDepthWords / 4 : kDepthWords / 2;
  const Microkernel* const kernels =
      gemm_part_for(dtype).microkernels + vectors_in_panel(halves[0].whole.cols) - 1;
  MicroTile tile{};
  tile.row_bytes = rows.line_bytes();
  tile.group_bytes = rows.at(0, kGroupWords) - rows.at(0, 0);
  tile.panel_line_bytes = kFrozenLineBytes;
  tile.panel_count = 1;
  tile.stream_step = kFrozenLineBytes * kRows / round_up(rows.rows, kRows) + 1;
  for (int64_t k = 0; k < rows.cols; k += piece) {
    tile.depth = std::min(piece, rows.cols - k);
    const bool is_last = k + tile.depth == rows.cols;
    tile.panel = panel + k * kFrozenLineBytes;
    tile.stream = is_last ? following : tile.panel + piece * kFrozenLineBytes;
    tile.rows = rows.at(0, k);
    const char* const end = tile.rows + rows.rows * tile.row_bytes;
    const char* const next_piece_rows = rows.at(0, is_last ? 0 : k + piece);
    for (const auto& [partial, whole] : halves) {
      if (whole.empty()) continue;
      tile.out = (is_last ? whole : partial).at(0, 0);
      tile.out_row_bytes = (is_last ? whole : partial).line_bytes();
      tile.out_fractal_bytes = partial.at(0, kFractal) - partial.at(0, 0);
      tile.earlier = accumulates || k > 0 ? partial.at(0, 0) : nullptr;
      tile.earlier_row_bytes = partial.line_bytes();
      for (int64_t left = whole.rows; left > 0; left -= kRows) {
        const int64_t count = std::min<int64_t>(left, kRows);
        const char* const after = tile.rows + count * tile.row_bytes;
        tile.next_rows = after == end ? next_piece_rows : after;
        tile.prefetches = workspace().prefetch_queue.take(prefetch_count(tile.depth));
        kernels[(count - 1) * kVectors](tile);
        tile.rows = after;
        tile.stream += tile.depth * tile.stream_step;
        tile.out += kRows * tile.out_row_bytes;
        if (tile.earlier) tile.earlier += kRows * tile.earlier_row_bytes;
      }
    }
  }
}

}  // namespace

// K is taken in passes over which `left` stays in the L2 cache.
void multiply_frozen(const Halves& out, const View& left, FrozenPart right, bool accumulates) {
  const int64_t per_word = elements_per_word(left.dtype);
  const int64_t depth = round_up(left.cols, per_word) / per_word;
  const int64_t step = per_word * round_up(kPassBytes / 4 / left.rows, kDepthWords);
  const int64_t first = right.first_column, end = first + out[0].whole.cols;
  const auto panel = [&](int64_t column, int64_t k) {
    return right.packed + (column / kPanelLanes * depth + k / per_word) * kFrozenLineBytes;
  };
  for (int64_t k = 0; k < left.cols; k += step) {
    const bool is_last = k + step >= left.cols;
    const View rows = as_word_rows(left.part(0, k, left.rows, std::min(step, left.cols - k)),
                                   workspace().scratch);
    for (int64_t column = first, next = 0; column < end; column = next) {
      next = std::min(end, round_up(column + 1, kPanelLanes));
      const auto part = [&](const Sums& half) {
        return half.of_pass(is_last).part(0, column - first, half.whole.rows, next - column);
      };
      const char* const following = next < end ? panel(next, k)
                                    : is_last  ? panel(end, 0)
                                               : panel(first, k + step);
      multiply_frozen_panel({part(out[0]), out[1].whole.empty() ? out[1] : part(out[1])}, rows,
                            panel(column, k) + column % kPanelLanes * 4, following, left.dtype,
                            accumulates || k > 0);
    }
  }
}

void simd_gemm(const Sums& out, const View& left, const View& right, GemmOptions options,
               FrozenWeights weights) {
  const View& whole = out.whole;
  const int64_t chain = options.has_short_chains ? kDepthWords / 4 : kDepthWords;
  if (whole.by_columns) {
    multiply_packed({whole.transposed(), whole.transposed()}, right.transposed(), left,
                    options.accumulates, options.left_is_stable, chain);
  } else if (suits_transposed_gemv(left, right) && whole == out.partial) {
    gemv(whole.transposed(), right.transposed(), left.transposed(), options.accumulates);
  } else if (const auto frozen = find_frozen(weights, right)) {
    multiply_frozen({out, Sums{}}, left, *frozen, options.accumulates);
  } else if (suits_gemv(left, right) && whole == out.partial) {
    gemv(whole, left, right, options.accumulates);
  } else {
    multiply_packed(out, left, right.transposed(), options.accumulates, options.right_is_stable,
                    chain);
  }
}

bool can_halve_with_simd(const View& left, const View& right, bool is_frozen) {
  return (is_frozen || packed_bytes(right.transposed()) <= 2 * kPassBytes) &&
         (left.cols <= kDepthWords || left.rows >= 2 * kBandRows);
}

void clear_packed_cache() { workspace().cache.clear(); }

}  // namespace pypto
