// Vectors as wide as the target has: AVX-512, AVX2, or 16 bytes that any compiler can lower.
#pragma once

#include <cstdint>
#include <cstring>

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

#define PYPTO_INLINE inline __attribute__((always_inline))
#define PYPTO_UNROLL _Pragma("GCC unroll 16")

namespace pypto {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / 4;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::type;

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
using HalfWords = Vector<std::uint16_t, kVectorBytes / 2>;

template <class V>
PYPTO_INLINE V load_bytes(const void* from, std::size_t bytes = sizeof(V)) {
  V value = {};
  std::memcpy(&value, from, bytes);
  return value;
}

template <class V>
PYPTO_INLINE void store_bytes(void* to, V value, std::size_t bytes = sizeof(V)) {
  std::memcpy(to, &value, bytes);
}

// Subtracting zero, unlike adding it, keeps the sign of a zero.
PYPTO_INLINE Floats splat(float value) { return value - Floats{}; }

// The 16-bit floats, by their bits.
struct Fp16 {
  std::uint16_t bits;
};
struct Bf16 {
  std::uint16_t bits;
};

PYPTO_INLINE Words extend(HalfWords bits) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

// The high half of each word must be zero.
PYPTO_INLINE HalfWords shorten(Words words) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_cvtepi32_epi16(__m512i(words)));
#elif defined(__AVX2__)
  const __m256i both = __m256i(words);
  return HalfWords(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

// How elements of type T are held in a vector: the 16-bit floats as fp32, others as they are.
// `unpack` is exact, and `pack` rounds to the nearest, ties to even.
template <class T>
struct Lanes {
  using Value = Vector<T>;
  using Stored = Value;
  static PYPTO_INLINE Value unpack(Stored bits) { return bits; }
  static PYPTO_INLINE Stored pack(Value value) { return value; }
};

template <>
struct Lanes<Bf16> {
  using Value = Floats;
  using Stored = HalfWords;
  static PYPTO_INLINE Floats unpack(HalfWords bits) { return Floats(extend(bits) << 16); }
  static PYPTO_INLINE HalfWords pack(Floats value) {
    const Words bits = Words(value);
    const Words rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return shorten((value == value ? rounded : bits | 0x400000) >> 16);
  }
};

template <>
struct Lanes<Fp16> {
  using Value = Floats;
  using Stored = HalfWords;
#if defined(__AVX512F__)
  static PYPTO_INLINE Floats unpack(HalfWords bits) { return _mm512_cvtph_ps(__m256i(bits)); }
  static PYPTO_INLINE HalfWords pack(Floats value) { return HalfWords(_mm512_cvtps_ph(value, 0)); }
#elif defined(__AVX2__)
  static PYPTO_INLINE Floats unpack(HalfWords bits) { return _mm256_cvtph_ps(__m128i(bits)); }
  static PYPTO_INLINE HalfWords pack(Floats value) { return HalfWords(_mm256_cvtps_ph(value, 0)); }
#else
  static PYPTO_INLINE Floats unpack(HalfWords bits) {
    const Words wide = extend(bits), magnitude = wide & 0x7fff;
    const Words normal = (magnitude << 13) + (112u << 23);
    const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
    const Words finite = magnitude < 0x400 ? subnormal : normal;
    return Floats((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (wide & 0x8000) << 16);
  }
  static PYPTO_INLINE HalfWords pack(Floats value) {
    const Words magnitude = Words(value) & 0x7fffffff;
    const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Adding one half makes the hardware round to a multiple of 2^-24.
    const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
    const Words special = value == value ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words finite = magnitude < (113u << 23) ? subnormal : normal;
    return shorten((magnitude >= (143u << 23) ? special : finite) | (Words(value) >> 16 & 0x8000));
  }
#endif
};

template <class T>
constexpr int kCount = sizeof(typename Lanes<T>::Stored) / sizeof(T);

// Lanes past `count` are zero.
template <class T>
PYPTO_INLINE typename Lanes<T>::Value load_lanes(const void* from, std::int64_t count = kCount<T>) {
  return Lanes<T>::unpack(load_bytes<typename Lanes<T>::Stored>(from, count * sizeof(T)));
}

template <class T>
PYPTO_INLINE void store_lanes(void* to, typename Lanes<T>::Value value,
                              std::int64_t count = kCount<T>) {
  store_bytes(to, Lanes<T>::pack(value), count * sizeof(T));
}

// Calls `step(position, count)` over `length` elements. In the main loop `count` is a constant.
template <int Count, class Step>
PYPTO_INLINE void for_each_vector(std::int64_t length, Step step) {
  std::int64_t position = 0;
  for (; position + Count <= length; position += Count) step(position, Count);
  if (position < length) step(position, (length - position) % Count);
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
    PYPTO_UNROLL
    for (int i = 0; i < kLanes; ++i) square.lines[i] = load_bytes<Words>(from + i * stride);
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
