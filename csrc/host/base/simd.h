// Vectors as wide as the target has: AVX-512, AVX2, or 16 bytes that any compiler can lower.
//
// Generated kernels include this, and <immintrin.h> would triple their compile time. So the few
// instructions that vector syntax cannot ask for are written as assembly.
#pragma once

#include <cstdint>
#include <cstring>

#include "host/base/types.h"

#define PYPTO_LAMBDA __attribute__((always_inline))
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
constexpr int64_t kCacheLine = 64;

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

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 masks only whole words, so the last bytes are moved separately. A call of memcpy would be
// slower, and would make the loop around it keep its vectors on the stack.
template <class V>
constexpr bool kIsMaskable = sizeof(V) >= 8 && sizeof(V) <= 32;
template <class V>
using WordsOf = Vector<std::int32_t, sizeof(V) <= 16 ? 16 : 32>;

template <class V>
PYPTO_INLINE WordsOf<V> word_numbers() {
  if constexpr (sizeof(V) <= 16) return WordsOf<V>{0, 1, 2, 3};
  if constexpr (sizeof(V) > 16) return WordsOf<V>{0, 1, 2, 3, 4, 5, 6, 7};
}

template <class V>
PYPTO_INLINE V load_masked(const void* from, std::size_t bytes) {
  const int whole = bytes / 4;
  WordsOf<V> words;
  asm("vmaskmovps (%1), %2, %0"
      : "=x"(words)
      : "r"(from), "x"(word_numbers<V>() < whole)
      : "memory");
  if (bytes % 4) {
    const auto* const rest = static_cast<const std::uint8_t*>(from) + 4 * whole;
    std::int32_t last = bytes & 1 ? rest[bytes & 2] : 0;
    if (bytes & 2) last = last << 16 | rest[1] << 8 | rest[0];
    words |= (word_numbers<V>() == whole) & last;
  }
  V value;
  std::memcpy(&value, &words, sizeof(V));
  return value;
}

template <class V>
PYPTO_INLINE void store_masked(void* to, V value, std::size_t bytes) {
  const int whole = bytes / 4;
  WordsOf<V> words = {};
  std::memcpy(&words, &value, sizeof(V));
  asm volatile("vmaskmovps %1, %2, (%0)"
               :
               : "r"(to), "x"(words), "x"(word_numbers<V>() < whole)
               : "memory");
  if (bytes % 4) {
    auto* const rest = static_cast<std::uint8_t*>(to) + 4 * whole;
    const std::uint32_t last = words[whole];
    if (bytes & 2) std::memcpy(rest, &last, 2);
    if (bytes & 1) rest[bytes & 2] = last >> 8 * (bytes & 2);
  }
}
#endif

// Bytes past `bytes` are zero, and are not touched in memory.
template <class V>
PYPTO_INLINE V load_bytes(const void* from, std::size_t bytes = sizeof(V)) {
  V value = {};
  if (bytes == sizeof(V)) {
    std::memcpy(&value, from, sizeof(V));
#if defined(__AVX512F__)
  } else if constexpr (sizeof(V) >= 16) {
    asm("vmovdqu8 (%1), %0%{%2%}%{z%}"
        : "=v"(value)
        : "r"(from), "Yk"((1ULL << bytes) - 1)
        : "memory");
#elif defined(__AVX2__)
  } else if constexpr (kIsMaskable<V>) {
    value = load_masked<V>(from, bytes);
#endif
  } else {
    std::memcpy(&value, from, bytes);
  }
  return value;
}

template <class V>
PYPTO_INLINE void store_bytes(void* to, V value, std::size_t bytes = sizeof(V)) {
  if (bytes == sizeof(V)) {
    std::memcpy(to, &value, sizeof(V));
#if defined(__AVX512F__)
  } else if constexpr (sizeof(V) >= 32) {
    asm volatile("vmovdqu8 %1, (%0)%{%2%}"
                 :
                 : "r"(to), "v"(value), "Yk"((1ULL << bytes) - 1)
                 : "memory");
#elif defined(__AVX2__)
  } else if constexpr (kIsMaskable<V>) {
    store_masked(to, value, bytes);
#endif
  } else {
    std::memcpy(to, &value, bytes);
  }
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

#if defined(__AVX2__)
#define PYPTO_INSTRUCTION(Result, text, operand) \
  Result result;                                 \
  asm(text : "=v"(result) : "v"(operand));       \
  return result
#endif

PYPTO_INLINE Words extend(HalfWords bits) {
#if defined(__AVX2__)
  PYPTO_INSTRUCTION(Words, "vpmovzxwd %1, %0", bits);
#else
  return __builtin_convertvector(bits, Words);
#endif
}

PYPTO_INLINE Words extend(Vector<std::uint8_t, kLanes> bits) {
#if defined(__AVX512F__)
  PYPTO_INSTRUCTION(Words, "vpmovzxbd %1, %0", bits);
#elif defined(__AVX2__)
  const Vector<std::uint64_t, 16> whole_register = {std::uint64_t(bits)};
  PYPTO_INSTRUCTION(Words, "vpmovzxbd %1, %0", whole_register);
#else
  return __builtin_convertvector(bits, Words);
#endif
}

PYPTO_INLINE HalfWords shorten(Words words) {
#if defined(__AVX512F__)
  PYPTO_INSTRUCTION(HalfWords, "vpmovdw %1, %0", words);
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

// a * b + c. Kernels are compiled without contraction, so that ops round as they are written.
PYPTO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  return a;
#else
  return a * b + c;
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
  // Rounds to bf16 in the high half of each word. The result is wrong for NaN.
  static PYPTO_INLINE Words round(Floats value) {
    return Words(value) + 0x7fff + ((Words(value) >> 16) & 1);
  }
  static PYPTO_INLINE HalfWords pack(Floats value) {
#if defined(__AVX512BF16__)
    // The instruction treats subnormals as zero, so it is used only if there are none.
    bool has_none;
    std::uint16_t subnormals;
    asm("vfpclassps $0x20, %2, %1; kortestw %1, %1"
        : "=@ccz"(has_none), "=k"(subnormals)
        : "v"(value));
    if (__builtin_expect(has_none, true)) {
      PYPTO_INSTRUCTION(HalfWords, "vcvtneps2bf16 %1, %0", value);
    }
#endif
    return shorten((value == value ? round(value) : Words(value) | 0x400000) >> 16);
  }
};

template <>
struct Lanes<Fp16> {
  using Value = Floats;
  using Stored = HalfWords;
#if defined(__AVX2__)
  static PYPTO_INLINE Floats unpack(HalfWords bits) {
    PYPTO_INSTRUCTION(Floats, "vcvtph2ps %1, %0", bits);
  }
  static PYPTO_INLINE HalfWords pack(Floats value) {
    PYPTO_INSTRUCTION(HalfWords, "vcvtps2ph $0, %1, %0", value);
  }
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

PYPTO_INLINE void store_bf16_pair(char* to, Floats first, Floats second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Words joined;
  bool has_no_nan;
  asm("vcmpunordps %3, %2, %1; vtestps %1, %1"
      : "=@ccz"(has_no_nan), "=x"(joined)
      : "x"(first), "x"(second));
  if (__builtin_expect(has_no_nan, true)) {
    asm("vpackusdw %2, %1, %0; vpermq $0xd8, %0, %0"
        : "=x"(joined)
        : "x"(Lanes<Bf16>::round(first) >> 16), "x"(Lanes<Bf16>::round(second) >> 16));
    return store_bytes(to, joined);
  }
#elif defined(__AVX512BF16__)
  bool has_none;
  std::uint16_t subnormals[2];
  asm("vfpclassps $0x20, %3, %1; vfpclassps $0x20, %4, %2; kortestw %1, %2"
      : "=@ccz"(has_none), "=k"(subnormals[0]), "=k"(subnormals[1])
      : "v"(first), "v"(second));
  if (__builtin_expect(has_none, true)) {
    Words joined;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(joined) : "v"(first), "v"(second));
    return store_bytes(to, joined);
  }
#endif
  store_lanes<Bf16>(to, first);
  store_lanes<Bf16>(to + sizeof(HalfWords), second);
}

// Calls `step(position, count)` over `length` elements. In the main loop `count` is a constant.
template <int Count, class Step>
PYPTO_INLINE void for_each_vector(std::int64_t length, Step step) {
  std::int64_t position = 0;
  for (; position + Count <= length; position += Count) step(position, Count);
  if (position < length) step(position, (length - position) % Count);
}

}  // namespace pypto
