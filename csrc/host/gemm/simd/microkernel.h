// The register-blocked inner loop of the SIMD GEMM.
//
// Both operands are read as 32-bit *words* along K: one fp32 or int32, a pair of bf16, or four
// int8. One operand is packed into panels, whose lines are loaded as vectors. The other is read in
// place, as rows whose words are broadcast.
#pragma once

#include <array>
#include <utility>

#include "host/base/shuffle.h"
#include "host/gemm/simd/table.h"

namespace pypto {

constexpr int kRows = 6;
constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;  // 24 of 32 registers, or 12 of 16
constexpr int64_t kPanelLanes = kVectors * kLanes;
constexpr int64_t kWordsPerCacheLine = 16;
// This many words of a row are contiguous, in a fractal layout too.
constexpr int64_t kGroupWords = kBlockBytes / 4;
constexpr int kPrefetchesPerGroup = 2;
// Panels are read from the L2 cache faster than Intel's hardware prefetcher follows, so the
// microkernel prefetches this far ahead.
constexpr int64_t kPanelLeadBytes = 1024;

constexpr int64_t prefetch_count(int64_t depth) {
  return round_up(depth, kGroupWords) / kGroupWords * kPrefetchesPerGroup;
}

// The width of the next panel, with `lanes` left to pack. A last panel of one vector would do
// little work per load, so the panel before it gives up a vector. Vectors narrower than a fractal
// cannot do so, since each panel must start at a fractal.
constexpr int64_t next_panel_lanes(int64_t lanes) {
  const bool leaves_one = lanes > kPanelLanes && lanes <= kPanelLanes + kLanes;
  return leaves_one && kLanes == kFractal ? kPanelLanes - kLanes : std::min(lanes, kPanelLanes);
}

constexpr int64_t full_panel_count(int64_t lanes) {
  const int64_t count = lanes / kPanelLanes;
  return count - (count && next_panel_lanes(kPanelLanes + lanes % kPanelLanes) < kPanelLanes);
}

// Instructions are volatile inline assembly. Left to choose their form and order, GCC moves sums
// from register to register, spills some, and issues the prefetches in bursts.
PYPTO_INLINE void prefetch_in_order(const char* address) {
#if defined(__AVX2__)
  asm volatile("prefetcht0 %0" : : "m"(*address));
#else
  __builtin_prefetch(address);
#endif
}

struct FloatWords {
  using Sum = Floats;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) {
#if defined(__AVX2__)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + Floats(a) * Floats(b);
#endif
  }
};

struct IntWords {
  using Sum = Words;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) { return sum + a * b; }
};

#if defined(__AVX512BF16__)
constexpr bool kHasBf16Dots = true;
struct Bf16Pairs {
  using Sum = Floats;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#else
constexpr bool kHasBf16Dots = false;
using Bf16Pairs = FloatWords;
#endif

constexpr std::uint32_t kPlus128 = 0x80808080;  // xor with this adds 128 to each int8

#if defined(__AVX512VNNI__)
constexpr bool kHasInt8Dots = true;
// The instruction wants one side unsigned, so `a` comes with 128 added to each element.
struct Int8Quads {
  using Sum = Words;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#else
constexpr bool kHasInt8Dots = false;
using Int8Quads = IntWords;
#endif

struct MicroTile {
  int64_t depth;  // in words
  const char* rows;
  int64_t row_bytes, group_bytes;
  const char* next_rows;  // the rows of a later call, to prefetch
  const char* panel;      // a line of vectors for each word
  int64_t panel_line_bytes;
  const char* const* prefetches;  // for the L2 cache: kPrefetchesPerGroup for each group
  char* out;
  int64_t out_row_bytes;
  int64_t out_fractal_bytes;          // from one 16 lanes of a row to the next
  std::uint32_t compensation[kRows];  // what the 128 of Int8Quads adds to each row
  const char* earlier;  // sums to add, or null; laid out as `out` but for the row stride
  int64_t earlier_row_bytes;
  // One call can take several panels of the full width, `panel_bytes` apart.
  int64_t panel_count, panel_bytes;
  // If not null, this is prefetched instead of the panel's own lead, `stream_step` bytes a word.
  const char* stream;
  int64_t stream_step;
};

// Sums start from zero and are added to the output at the end, which keeps rounding errors small.
template <class Kind, int Rows, int Vectors>
PYPTO_INLINE void multiply_panel(const MicroTile& tile, const char* panel,
                                 const char* const*& prefetches, int64_t offset) {
  using Sum = typename Kind::Sum;
  // One vector per row gives too few sums to cover a multiply's latency, so two sets take turns.
  constexpr int kSets = Vectors == 1 ? 2 : 1;
  Sum sums[kSets][Rows][Vectors] = {};
  const int64_t row_bytes = tile.row_bytes;
  const int64_t gap = tile.group_bytes - kBlockBytes;
  const char *rows = tile.rows, *next_rows = tile.next_rows;
  constexpr int64_t kDenseBytes = Vectors * kVectorBytes;
  const int64_t line_bytes = Vectors == kVectors ? kDenseBytes : tile.panel_line_bytes;
  const char* ahead = tile.stream ? tile.stream : panel + kPanelLeadBytes;
  const int64_t ahead_step = tile.stream ? tile.stream_step : line_bytes;
  // Each group prefetches a cache line of half of the rows.
  int64_t hop = kRows / 2 * row_bytes;

  const auto step = [&](int set, int64_t stride) PYPTO_LAMBDA {
    Words lanes[Vectors];
    PYPTO_UNROLL
    for (int v = 0; v < Vectors; ++v) lanes[v] = load_bytes<Words>(panel + v * kVectorBytes);
    PYPTO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words word = Words(splat(load_bytes<float>(rows + r * row_bytes)));
      if (r * kCacheLine < kDenseBytes) prefetch_in_order(ahead + r * kCacheLine);
      PYPTO_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[set][r][v] = Kind::step(sums[set][r][v], lanes[v], word);
    }
    panel += stride;
    ahead += ahead_step;
    rows += 4;
  };
  const auto prefetch = [&]() PYPTO_LAMBDA {
    PYPTO_UNROLL
    for (int r = 0; r < kRows / 2; ++r) __builtin_prefetch(next_rows + r * row_bytes);
    next_rows += hop + kBlockBytes;
    hop = -hop;
    PYPTO_UNROLL
    for (int i = 0; i < kPrefetchesPerGroup; ++i) __builtin_prefetch(*prefetches++, 0, 2);
  };
  int64_t left = tile.depth;
  // Unrolling every shape would only lengthen the build.
  for (; Rows == kRows && line_bytes == kDenseBytes && left >= kGroupWords;
       left -= kGroupWords, rows += gap) {
    prefetch();
    PYPTO_UNROLL
    for (int word = 0; word < kGroupWords; ++word) step(word % kSets, kDenseBytes);
  }
  // The hint keeps this loop from affecting the register allocation of the one above.
  for (; __builtin_expect(left > 0, Rows != kRows); left -= kGroupWords, rows += gap) {
    prefetch();
    const char* const end = rows + 4 * std::min(left, kGroupWords);
    do {
      step(0, line_bytes);
      if (kSets == 2 && rows != end) step(kSets - 1, line_bytes);
    } while (rows != end);
  }

  const bool accumulates = tile.earlier;
  const char* earlier = accumulates ? tile.earlier + offset : nullptr;
  const int64_t fractal_bytes = tile.out_fractal_bytes;
  const int64_t out_row_bytes = tile.out_row_bytes, earlier_row_bytes = tile.earlier_row_bytes;
  char* out = tile.out + offset;
  PYPTO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PYPTO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Sum sum = kSets == 2 ? sums[0][r][v] + sums[kSets - 1][r][v] : sums[0][r][v];
      if constexpr (std::is_same_v<Sum, Words> && kHasInt8Dots) sum -= tile.compensation[r];
      const int64_t at = v * kLanes / kFractal * fractal_bytes + v * kLanes % kFractal * 4;
      store_bytes(out + at, accumulates ? load_bytes<Sum>(earlier + at) + sum : sum);
    }
    out += out_row_bytes;
    if (accumulates) earlier += earlier_row_bytes;
  }
}

template <class Kind, int Rows, int Vectors>
void microkernel(const MicroTile& tile) {
  const char* const* prefetches = tile.prefetches;
  const int64_t count = Vectors == kVectors ? tile.panel_count : 1;
  int64_t i = 0;
  do {
    multiply_panel<Kind, Rows, Vectors>(tile, tile.panel + i * tile.panel_bytes, prefetches,
                                        i * (kPanelLanes / kFractal) * tile.out_fractal_bytes);
  } while (++i < count);
}

using Microkernels = std::array<Microkernel, kRows * kVectors>;

template <class Kind, int... I>
constexpr Microkernels list_microkernels(std::integer_sequence<int, I...>) {
  return {microkernel<Kind, I / kVectors + 1, I % kVectors + 1>...};
}

// The index is (rows - 1) * kVectors + (vectors - 1).
template <class Kind>
constexpr Microkernels kMicrokernels =
    list_microkernels<Kind>(std::make_integer_sequence<int, kRows * kVectors>{});

}  // namespace pypto
