// The register-blocked inner loop of a matrix product.
//
// Both operands are read as 32-bit *words* along K: one fp32, one int32, or a pair of bf16. One
// operand is packed into panels, whose lines are loaded as vectors. The other is read where it
// lies, as rows whose words are broadcast.
#pragma once

#include <array>
#include <utility>

#include "host/gemm.h"
#include "host/shuffle.h"

namespace pypto {

constexpr int kRows = 6;
constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;  // 24 of 32 registers, or 12 of 16
constexpr int64_t kPanelLanes = kVectors * kLanes;
constexpr int64_t kWordsPerCacheLine = 16;

struct FloatWords {
  using Sum = Floats;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) { return sum + Floats(a) * Floats(b); }
};

struct IntWords {
  using Sum = Words;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) { return sum + a * b; }
};

#if defined(__AVX512BF16__)
constexpr bool kHasBf16Pairs = true;
struct Bf16Pairs {
  using Sum = Floats;
  static PYPTO_INLINE Sum step(Sum sum, Words a, Words b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
#else
constexpr bool kHasBf16Pairs = false;
using Bf16Pairs = FloatWords;
#endif

struct MicroTile {
  int64_t depth;  // in words
  const char* rows;
  int64_t row_bytes;
  const char* upcoming;  // the rows of a later call, to prefetch
  const char* panel;
  char* out[kRows];
  int64_t out_fractal_bytes;  // from one 16 lanes of a row to the next
  bool accumulates;
};

// Sums start from zero and are added to the output at the end, which keeps rounding errors small.
template <class Kind, int Rows, int Vectors>
void microkernel(const MicroTile& tile) {
  using Sum = typename Kind::Sum;
  // One vector per row gives too few sums to cover a multiply's latency, so two sets take turns.
  constexpr bool kAlternates = Vectors == 1;
  Sum sums[Rows][Vectors] = {}, resting[Rows] = {};
  const int64_t row_bytes = tile.row_bytes;
  const char* rows = tile.rows;
  const char* panel = tile.panel;
  const char* upcoming = tile.upcoming;

  for (int64_t left = tile.depth; left > 0; left -= kWordsPerCacheLine) {
    PYPTO_UNROLL
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(upcoming + r * row_bytes);
    upcoming += 4 * kWordsPerCacheLine;
    const char* const end = rows + 4 * std::min(left, kWordsPerCacheLine);
    do {
      Words lanes[Vectors];
      PYPTO_UNROLL
      for (int v = 0; v < Vectors; ++v) lanes[v] = load_bytes<Words>(panel + v * kVectorBytes);
      PYPTO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words word = Words(splat(load_bytes<float>(rows + r * row_bytes)));
        PYPTO_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Kind::step(sums[r][v], lanes[v], word);
        if (kAlternates) std::swap(sums[r][0], resting[r]);
      }
      panel += 4 * kPanelLanes;
      rows += 4;
    } while (rows != end);
  }

  const bool accumulates = tile.accumulates;
  const int64_t fractal_bytes = tile.out_fractal_bytes;
  PYPTO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    char* const row = tile.out[r];
    if (kAlternates) sums[r][0] += resting[r];
    PYPTO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      char* out = row + v * kLanes / kFractal * fractal_bytes + v * kLanes % kFractal * 4;
      store_bytes(out, accumulates ? load_bytes<Sum>(out) + sums[r][v] : sums[r][v]);
    }
  }
}

using Microkernel = void (*)(const MicroTile&);
using Microkernels = std::array<Microkernel, kRows * kVectors>;

template <class Kind, int... I>
constexpr Microkernels list_microkernels(std::integer_sequence<int, I...>) {
  return {microkernel<Kind, I / kVectors + 1, I % kVectors + 1>...};
}

// Indexed by (rows - 1) * kVectors + (vectors - 1).
template <class Kind>
constexpr Microkernels kMicrokernels =
    list_microkernels<Kind>(std::make_integer_sequence<int, kRows * kVectors>{});

}  // namespace pypto
