// Rounding and saturation follow the page on Cast for registers.
#include "numbers.h"

#include <algorithm>
#include <cmath>

namespace chip {
namespace {

struct Format {
  int mantissa_bits, bias;
  uint64_t largest;  // the bits of the largest finite value
  bool has_infinity, has_nan;
};

Format format_of(Type type) {
  switch (type) {
    case F32:
      return {23, 127, 0x7f7fffff, true, true};
    case F16:
      return {10, 15, 0x7bff, true, true};
    case BF16:
      return {7, 127, 0x7f7f, true, true};
    case E5M2:
      return {2, 15, 0x7b, true, true};
    case E4M3:
      return {3, 7, 0x7e, false, true};
    default:
      return {type == E2M1 ? 1 : 2, 1, 7, false, false};
  }
}

constexpr uint64_t kHif8Nan = 0x80, kHif8Infinity = 0x6f, kHif8Largest = 0x6e;

// A prefix gives the width of the exponent, which is a sign and a magnitude with a hidden one.
double decode_hif8(uint64_t bits) {
  if (bits == kHif8Nan) return NAN;
  const int code = bits & 0x7f, sign = bits & 0x80 ? -1 : 1;
  if (code == kHif8Infinity) return sign * INFINITY;
  if (code < 8) return code ? std::ldexp(sign, code - 23) : 0;
  const int width = code >= 0x20 ? (code >> 5) + 1 : code >> 4;
  const int mantissa_bits = std::min(3, 5 - width);
  const int field = code >> mantissa_bits & ((1 << width) - 1), hidden = (1 << width) / 2;
  const int exponent = field & hidden ? -field : field + hidden;
  const int mantissa = (1 << mantissa_bits) + code % (1 << mantissa_bits);
  return std::ldexp(sign * mantissa, exponent - mantissa_bits);
}

// Ties go away from zero. Infinity has the place of 1.5 * 2^15.
uint64_t encode_hif8(double value, bool saturates) {
  if (std::isnan(value)) return saturates ? 0 : kHif8Nan;
  const double size = std::min(std::abs(value), 49152.0);
  uint64_t best = 0;
  double nearest = 0;
  for (uint64_t code = 1; code < 0x80; ++code) {
    const double other = code == kHif8Infinity ? 49152 : decode_hif8(code);
    const double gain = std::abs(nearest - size) - std::abs(other - size);
    if (gain > 0 || (gain == 0 && other > nearest)) best = code, nearest = other;
  }
  if (best == kHif8Infinity && saturates) best = kHif8Largest;
  return best && value < 0 ? best | 0x80 : best;
}

uint64_t encode_float(Type type, double value, Rounding rounding, bool saturates) {
  const Format format = format_of(type);
  const uint64_t sign_bit = uint64_t(1) << (bits_of(type) - 1);
  const uint64_t sign = std::signbit(value) ? sign_bit : 0;
  saturates |= !format.has_nan;
  if (std::isnan(value)) return saturates ? 0 : sign_bit - 1;
  if (value == 0) return sign;
  if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), 1 - format.bias);
    const double steps =
        round_to_integer(std::ldexp(value, format.mantissa_bits - exponent), rounding);
    const uint64_t bits =
        (uint64_t(exponent + format.bias - 1) << format.mantissa_bits) + uint64_t(std::abs(steps));
    if (bits <= format.largest) return sign | bits;
    const Rounding inwards = sign ? Rounding::C : Rounding::F;
    saturates |= rounding == inwards || rounding == Rounding::Z || rounding == Rounding::O;
  }
  return sign | (format.largest + !saturates);
}

}  // namespace

const char* name_of(Type type) {
  static const char* const kNames[] = {"int8",  "uint8",  "int16", "uint16", "int32", "uint32",
                                       "int64", "uint64", "int4",  "fp32",   "fp16",  "bf16",
                                       "e4m3",  "e5m2",   "e8m0",  "hif8",   "e2m1",  "e1m2"};
  return kNames[type];
}

uint64_t get_bits(const uint8_t* array, int64_t index, int bits) {
  if (bits == 4) return array[index / 2] >> index % 2 * 4 & 15;
  uint64_t value = 0;
  std::memcpy(&value, array + index * (bits / 8), bits / 8);
  return value;
}

void set_bits(uint8_t* array, int64_t index, int bits, uint64_t value) {
  if (bits == 4) {
    const int shift = index % 2 * 4;
    array[index / 2] = (array[index / 2] & ~(15 << shift)) | (value & 15) << shift;
  } else {
    std::memcpy(array + index * (bits / 8), &value, bits / 8);
  }
}

int64_t to_integer(Type type, uint64_t bits) {
  const int spare = 64 - bits_of(type);
  return is_signed(type) ? int64_t(bits << spare) >> spare : bits << spare >> spare;
}

uint64_t from_integer(Type type, __int128 value, bool saturates) {
  const __int128 end = __int128(1) << (bits_of(type) - is_signed(type));
  return uint64_t(saturates ? std::clamp(value, is_signed(type) ? -end : 0, end - 1) : value);
}

double decode(Type type, uint64_t bits) {
  if (type == F32) return __builtin_bit_cast(float, uint32_t(bits));
  if (!is_float(type)) return type == U64 ? double(bits) : double(to_integer(type, bits));
  if (type == HIF8) return decode_hif8(bits);
  if (type == E8M0) return bits == 0xff ? NAN : std::ldexp(1, int(bits) - 127);
  const Format format = format_of(type);
  const uint64_t sign_bit = uint64_t(1) << (bits_of(type) - 1), size = bits & (sign_bit - 1);
  const double sign = bits & sign_bit ? -1 : 1;
  if (size > format.largest) {
    return format.has_infinity && size == format.largest + 1 ? sign * INFINITY : NAN;
  }
  const int exponent = std::max<int>(size >> format.mantissa_bits, 1);
  const uint64_t steps = size - (uint64_t(exponent - 1) << format.mantissa_bits);
  return sign * std::ldexp(steps, exponent - format.bias - format.mantissa_bits);
}

uint64_t encode(Type type, double value, Rounding rounding, bool saturates) {
  if (type == F32 && rounding == Rounding::R) return __builtin_bit_cast(uint32_t, float(value));
  if (type == HIF8) return encode_hif8(value, saturates);
  if (is_float(type)) return encode_float(type, value, rounding, saturates && type != F32);
  if (std::isnan(value)) return 0;
  // The low 64 bits of anything larger than this are zero too.
  const double whole = std::clamp(round_to_integer(value, rounding), -0x1p120, 0x1p120);
  return from_integer(type, __int128(whole), saturates || std::isinf(value));
}

uint64_t encode(Type type, const Scalar& scalar) {
  if (scalar.is_raw || (!scalar.is_real && !is_float(type))) return scalar.bits;
  return encode(type, scalar.real, is_float(type) ? Rounding::R : Rounding::Z);
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::R:
      return std::nearbyint(value);
    case Rounding::F:
      return std::floor(value);
    case Rounding::C:
      return std::ceil(value);
    case Rounding::Z:
      return std::trunc(value);
    case Rounding::O:
      return std::fmod(std::floor(value), 2) != 0 ? std::floor(value) : std::ceil(value);
    default:
      return std::round(value);
  }
}

double flush_subnormal(Type type, double value) {
  const bool is_subnormal = std::abs(value) < std::ldexp(1, 1 - format_of(type).bias);
  return is_subnormal ? std::copysign(0, value) : value;
}

}  // namespace chip

// clang calls these to convert to bf16, and libgcc has them only from version 13.
extern "C" __bf16 __truncdfbf2(double value) {
  return __builtin_bit_cast(__bf16, uint16_t(chip::encode(chip::BF16, value)));
}

extern "C" __bf16 __truncsfbf2(float value) { return __truncdfbf2(value); }
