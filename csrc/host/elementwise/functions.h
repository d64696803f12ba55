// What each elementwise op does to a vector of lanes.
#pragma once

#include <type_traits>
#include <utility>

#include "host/abi/kernel.h"
#include "host/base/simd.h"

namespace pypto {

PYPTO_INLINE Floats square_root(Floats x) {
#if defined(__AVX2__)
  PYPTO_INSTRUCTION(Floats, "vsqrtps %1, %0", x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// `bound > x ? bound : x` and its mirror image, so that a NaN in `x` stays.
template <class V>
PYPTO_INLINE V at_least(V x, V bound) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) {
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
  }
#endif
  return bound > x ? bound : x;
}

template <class V>
PYPTO_INLINE V at_most(V x, V bound) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) {
    asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
  }
#endif
  return bound < x ? bound : x;
}

// Several vectors that go through the same ops together.
template <int N>
struct Batch {
  Floats parts[N];
};

template <int N, class Function>
PYPTO_INLINE Batch<N> make_batch(Function part) {
  if constexpr (N == 1) return {{part(0)}};
  if constexpr (N == 2) return {{part(0), part(1)}};
  if constexpr (N == 4) return {{part(0), part(1), part(2), part(3)}};
}

// value * 2^n, for a whole number n = x / ln(2), roughly.
PYPTO_INLINE Floats times_power_of_two(Floats value, Floats n, Floats x) {
#if defined(__AVX512F__)
  // Lanes that come to zero are masked off, because an underflow stalls Intel's cores.
  std::uint16_t is_large_enough;
  asm("vcmpnltps %2, %1, %0" : "=Yk"(is_large_enough) : "v"(x), "vm"(splat(-104.0f)));
  asm("vscalefps %1, %0, %0%{%2%}%{z%}" : "+v"(value) : "v"(n), "Yk"(is_large_enough));
  return value;
#else
  // Two factors, because 2^n itself can be out of range when the result is not.
  const Ints is_zero = x < -104.0f;
  const Ints exponent = __builtin_convertvector(n, Ints) & ~is_zero, half = exponent >> 1;
  return Floats(Ints(value) & ~is_zero) * Floats(Words(half + 127) << 23) *
         Floats(Words(exponent - half + 127) << 23);
#endif
}

// Whether every e^x is a normal number. Only AVX2 gains by asking, so elsewhere this says no.
template <int N>
PYPTO_INLINE bool has_ordinary_powers([[maybe_unused]] Batch<N> x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // As integers, the magnitudes keep their order, and a NaN is the largest.
  Ints largest = Ints(x.parts[0]) & 0x7fffffff;
  PYPTO_UNROLL
  for (int i = 1; i < N; ++i)
    asm("vpmaxsd %1, %0, %0" : "+x"(largest) : "x"(Ints(x.parts[i]) & 0x7fffffff));
  bool is_ordinary;
  asm("vtestps %1, %1" : "=@ccz"(is_ordinary) : "x"(largest > Ints(splat(86.0f))));
  return is_ordinary;
#else
  return false;
#endif
}

// Computes e^x to about one ULP, as 2^n e^r with |r| at most ln(2) / 2. Each step is taken for the
// whole batch, since one vector's chain of latencies is long.
template <int N>
PYPTO_INLINE Batch<N> exponentials(Batch<N> x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it rounds to a whole number
  const auto all = [](float value) PYPTO_LAMBDA {
    return make_batch<N>([&](int) PYPTO_LAMBDA { return splat(value); });
  };
  const auto fused = [](Batch<N> a, Batch<N> b, Batch<N> c) PYPTO_LAMBDA {
    return make_batch<N>(
        [&](int i) PYPTO_LAMBDA { return multiply_add(a.parts[i], b.parts[i], c.parts[i]); });
  };
  const bool is_ordinary = __builtin_expect(has_ordinary_powers(x), true);
  if (!is_ordinary)
    x = make_batch<N>([&](int i) PYPTO_LAMBDA { return at_most(x.parts[i], splat(89.0f)); });
  Batch<N> rounded = fused(x, all(1.44269504f), all(kRounder));
  Batch<N> n = make_batch<N>([&](int i) PYPTO_LAMBDA { return rounded.parts[i] - kRounder; });
  // The first part of ln(2) is short enough for its product with n to be exact.
  Batch<N> r = fused(n, all(2.12194440e-4f), fused(n, all(-0.693359375f), x));
  // The polynomial is a minimax fit, within 4e-9.
  Batch<N> series = fused(all(1.38145592e-3f), r, all(8.36873520e-3f));
  series = fused(series, r, all(4.16683890e-2f));
  series = fused(series, r, all(0.166665211f));
  series = fused(series, r, all(0.499999940f));
  series = fused(series, r, all(1.0f));
  series = fused(series, r, all(1.0f));
  if (is_ordinary) {
    // The low bits of `rounded` are n, which goes straight into the exponent.
    return make_batch<N>([&](int i) PYPTO_LAMBDA {
      return Floats(Words(series.parts[i]) + (Words(rounded.parts[i]) << 23));
    });
  }
  return make_batch<N>([&](int i) PYPTO_LAMBDA {
    return times_power_of_two(series.parts[i], n.parts[i], x.parts[i]);
  });
}

PYPTO_INLINE Floats exponential(Floats x) { return exponentials<1>({x}).parts[0]; }

PYPTO_INLINE Floats logarithm(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_logf(x[i]);
  return x;
}

template <class V>
PYPTO_INLINE V magnitude(V x) {
  if constexpr (std::is_same_v<V, Floats>) {
    return Floats(Words(x) & 0x7fffffff);
  } else {
    return x < V{} ? -x : x;
  }
}

template <class V>
PYPTO_INLINE V divided(V a, V b) {
  using T = std::decay_t<decltype(a[0])>;
  if constexpr (std::is_integral_v<T>) {
    for (unsigned i = 0; i < sizeof(V) / sizeof(T); ++i)
      a[i] = b[i] ? quotient<T>(a[i], b[i]) : T(-1);
    return a;
  } else {
    return a / b;
  }
}

#define PYPTO_CASE(name, value) \
  if constexpr (Function == op::name) return value;

template <op::Unary Function, class V>
PYPTO_INLINE V lanewise(V x) {
  PYPTO_UNARY_OPS(PYPTO_CASE)
}

template <op::Binary Function, class V>
PYPTO_INLINE V lanewise(V a, V b) {
  PYPTO_BINARY_OPS(PYPTO_CASE)
}

#undef PYPTO_CASE

template <class V>
PYPTO_INLINE auto holds(op::Compare function, V a, V b) {
  switch (function) {
    case op::eq:
      return a == b;
    case op::ne:
      return a != b;
    case op::lt:
      return a < b;
    case op::le:
      return a <= b;
    case op::gt:
      return a > b;
    default:
      return a >= b;
  }
}

// The ops on integers alone are rare, so they work on one element at a time.
template <class T>
T bitwise(op::Binary function, T a, T b) {
  constexpr unsigned kBits = 8 * sizeof(T);
  const bool shifts_all_out = std::make_unsigned_t<T>(b) >= kBits;
  switch (function) {
    case op::and_:
      return a & b;
    case op::or_:
      return a | b;
    case op::xor_:
      return a ^ b;
    case op::shl:
      return shifts_all_out ? 0 : T(std::uint64_t(a) << b);
    default:
      return shifts_all_out ? a >> (kBits - 1) >> 1 : a >> b;
  }
}

}  // namespace pypto
