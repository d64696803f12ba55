#include "host/base/minifloat.h"

namespace pypto {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kNoCode = -1;

float with_exponent(int mantissa, int mantissa_bits, int exponent) {
  return __builtin_ldexpf(float((1 << mantissa_bits) + mantissa), exponent - mantissa_bits);
}

float ieee_magnitude(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
  if (exponent == 0) return __builtin_ldexpf(float(mantissa), 1 - bias - mantissa_bits);
  return with_exponent(mantissa, mantissa_bits, exponent - bias);
}

// A prefix gives the width of the exponent, which is a sign and then a magnitude without its
// leading one. The mantissa has the bits that are left.
float hf8_magnitude(int code) {
  if (code < 8) return code ? __builtin_ldexpf(1, code - 23) : 0;
  if (code < 16) return with_exponent(code & 7, 3, 0);
  const int width = code < 32 ? 1 : 1 + code / 32, mantissa_bits = width < 3 ? 3 : 5 - width;
  const int field = code >> mantissa_bits, leading = 1 << (width - 1);
  const int size = leading | (field & (leading - 1));
  return with_exponent(code & ((1 << mantissa_bits) - 1), mantissa_bits,
                       field & leading ? -size : size);
}

struct Format {
  struct Step {
    float magnitude;
    int code;
  };

  // `overflow` is the code after that of the largest value: infinity, or else NaN.
  Format(float (*magnitude)(int), int sign, int overflow, int nan)
      : sign(sign), overflow(overflow), nan(nan) {
    const float limit = overflow == kNoCode ? kInfinity : magnitude(overflow);
    for (int code = 0; code < (sign ? sign : 256); ++code) {
      const float size = magnitude(code);
      const float special = code == overflow && code != nan ? kInfinity : __builtin_nanf("");
      values[code | sign] = -(size < limit ? size : special);
      values[code] = -values[code | sign];
      if (size > limit) continue;
      int at = count++;
      for (; at > 0 && steps[at - 1].magnitude > size; --at) steps[at] = steps[at - 1];
      steps[at] = {size, code};
    }
    if (nan != kNoCode) values[nan] = __builtin_nanf("");
  }

  int sign, overflow, nan;
  float values[256] = {};
  Step steps[256];  // ascending, and ending with the value that `overflow` would have had
  int count = 0;
};

// The formats are in the order of DataType.
const Format kFormats[] = {
    {[](int code) { return ieee_magnitude(code, 3, 7); }, 0x80, 0x7f, 0x7f},
    {[](int code) { return ieee_magnitude(code, 2, 15); }, 0x80, 0x7c, 0x7f},
    {[](int code) { return __builtin_ldexpf(1, code - 127); }, 0, 0xff, 0xff},
    {hf8_magnitude, 0x80, 0x6f, 0x80},
    {[](int code) { return ieee_magnitude(code, 1, 1); }, 8, kNoCode, kNoCode},
    {[](int code) { return ieee_magnitude(code, 2, 1); }, 8, kNoCode, kNoCode},
};

const Format& format_of(DataType dtype) { return kFormats[int(dtype) - int(DataType::FP8E4M3FN)]; }

// Whether `value`, whose magnitude is above that of `low`, rounds to `high`.
bool rounds_outwards(float value, Format::Step low, Format::Step high, RoundMode mode) {
  const double size = __builtin_fabs(value);
  const double middle = high.magnitude == kInfinity ? 1.5 * low.magnitude
                                                    : (double(low.magnitude) + high.magnitude) / 2;
  switch (mode) {
    case RoundMode::CAST_TRUNC:
      return false;
    case RoundMode::CAST_FLOOR:
      return value < 0;
    case RoundMode::CAST_CEIL:
      return value > 0;
    case RoundMode::CAST_ODD:
      return low.code % 2 == 0;
    case RoundMode::CAST_ROUND:
      return size >= middle;
    default:
      return size == middle ? low.code % 2 : size > middle;
  }
}

}  // namespace

const float* minifloat_values(DataType format) { return format_of(format).values; }

std::uint8_t encode_minifloat(float value, DataType dtype, RoundMode mode, bool saturates) {
  const Format& format = format_of(dtype);
  if (value != value) return format.nan == kNoCode ? 0 : format.nan;
  const float size = __builtin_fabsf(value);
  const bool can_overflow = format.overflow != kNoCode;
  const int largest = format.count - 1 - can_overflow;
  int at = 0;
  for (int stride = 128; stride; stride /= 2) {
    if (at + stride <= largest && format.steps[at + stride].magnitude <= size) at += stride;
  }
  const Format::Step low = format.steps[at];
  if (size > low.magnitude && (at < largest || (can_overflow && !saturates))) {
    at += size == kInfinity || rounds_outwards(value, low, format.steps[at + 1], mode);
  }
  const int code = format.steps[at].code;
  // HF8 has NaN in the place of a negative zero.
  return __builtin_signbit(value) && (code | format.sign) != format.nan ? code | format.sign : code;
}

}  // namespace pypto
