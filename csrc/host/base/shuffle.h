// Shuffles and transposes of vectors.
#pragma once

#include "host/base/simd.h"

#if defined(__AVX2__)
// GCC 12 warns about the deliberately undefined values inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace pypto {

// One bit per lane of a comparison's result.
PYPTO_INLINE std::uint32_t lane_bits(Ints lanes) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(lanes));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(lanes));
#else
  return (lanes[0] & 1) | (lanes[1] & 2) | (lanes[2] & 4) | (lanes[3] & 8);
#endif
}

PYPTO_INLINE Ints bit_lanes(std::uint32_t bits) {
  Words own_bit;
  PYPTO_UNROLL
  for (int i = 0; i < kLanes; ++i) own_bit[i] = 1u << i;
  return (own_bit & bits) != 0;
}

// Interleaves the lanes of `a` and `b`: the first halves into `low`, the second into `high`.
PYPTO_INLINE void zip(Words a, Words b, Words& low, Words& high) {
#if defined(__AVX512F__)
  const Words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
  high = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order + 8), __m512i(b)));
#elif defined(__AVX2__)
  const __m256i first = _mm256_unpacklo_epi32(__m256i(a), __m256i(b));
  const __m256i second = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
  low = Words(_mm256_permute2x128_si256(first, second, 0x20));
  high = Words(_mm256_permute2x128_si256(first, second, 0x31));
#else
  low = Words{a[0], b[0], a[1], b[1]};
  high = Words{a[2], b[2], a[3], b[3]};
#endif
}

// A square of 32-bit values in registers. Strides are in bytes.
struct Square {
  Words lines[kLanes];

  static PYPTO_INLINE Square load_transposed(const char* from, std::int64_t stride) {
    Square square;
#if defined(__AVX2__) && !defined(__AVX512F__)
    // The loads do the exchange between the halves of the registers, at which shuffles are slow.
    PYPTO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](int i) PYPTO_LAMBDA {
        const char* const first = from + i * stride + 16 * half;
        return _mm256_set_m128i(load_bytes<__m128i>(first + 4 * stride),
                                load_bytes<__m128i>(first));
      };
      const __m256i a = pair(0), b = pair(1), c = pair(2), d = pair(3);
      const __m256i low[] = {_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)};
      const __m256i high[] = {_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)};
      Words* const four = square.lines + 4 * half;
      four[0] = Words(_mm256_unpacklo_epi64(low[0], low[1]));
      four[1] = Words(_mm256_unpackhi_epi64(low[0], low[1]));
      four[2] = Words(_mm256_unpacklo_epi64(high[0], high[1]));
      four[3] = Words(_mm256_unpackhi_epi64(high[0], high[1]));
    }
    return square;
#else
    PYPTO_UNROLL
    for (int i = 0; i < kLanes; ++i) square.lines[i] = load_bytes<Words>(from + i * stride);
    return square.transposed();
#endif
  }

#if defined(__AVX512F__)
  // The same, for lines whose second halves lie `gap` bytes after their first, as in two fractals.
  static PYPTO_INLINE Square load_transposed(const char* from, std::int64_t stride,
                                             std::int64_t gap) {
    Square square;
    PYPTO_UNROLL
    for (int i = 0; i < kLanes; ++i, from += stride) {
      square.lines[i] = Words(_mm512_inserti64x4(_mm512_castsi256_si512(load_bytes<__m256i>(from)),
                                                 load_bytes<__m256i>(from + gap), 1));
    }
    return square.transposed();
  }
#endif

  PYPTO_INLINE Square transposed() const {
    Square square = *this;
    PYPTO_UNROLL
    for (int round = 1; round < kLanes; round *= 2) {
      Square next;
      PYPTO_UNROLL
      for (int i = 0; i < kLanes / 2; ++i) {
        zip(square.lines[i], square.lines[i + kLanes / 2], next.lines[2 * i],
            next.lines[2 * i + 1]);
      }
      square = next;
    }
    return square;
  }

  PYPTO_INLINE void store(char* to, std::int64_t stride) const {
    PYPTO_UNROLL
    for (int i = 0; i < kLanes; ++i) store_bytes(to + i * stride, lines[i]);
  }
};

}  // namespace pypto
