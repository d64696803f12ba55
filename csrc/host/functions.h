// Elementary functions on vectors of fp32.
#pragma once

#include <cmath>

#include "host/simd.h"

namespace pypto {

template <class V, class Function>
PYPTO_INLINE V each_lane(V value, Function function) {
  for (unsigned i = 0; i < sizeof(V) / sizeof(value[0]); ++i) value[i] = function(value[i]);
  return value;
}

PYPTO_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return each_lane(x, [](float lane) { return std::sqrt(lane); });
#endif
}

// Within about one unit in the last place: e^x = 2^n e^r, with |r| at most ln(2) / 2.
PYPTO_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = x < -104.0f ? splat(-104.0f) : x;
  x = x > 89.0f ? splat(89.0f) : x;
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats n = shifted - kRounder;
  // The first part of ln(2) is short enough for its product with n to be exact.
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + coefficient;
  }
#if defined(__AVX512F__)
  return _mm512_scalef_ps(series, n);
#else
  // Two factors, because 2^n itself can be out of range when the result is not.
  const Ints exponent = Ints(shifted) - Ints(splat(kRounder)), half = exponent >> 1;
  return series * Floats(Words(half + 127) << 23) * Floats(Words(exponent - half + 127) << 23);
#endif
}

}  // namespace pypto
