// The chip's number formats. A value is a double, which holds every one but a large 64-bit integer.
#pragma once

#include "operands.h"

namespace chip {

constexpr bool is_float(Type type) { return type >= F32; }
constexpr bool is_signed(Type type) { return type <= S4 && type % 2 == 0; }

constexpr int bits_of(Type type) {
  if (type == S4 || type >= E2M1) return 4;
  return type < S4 ? 8 << type / 2 : type == F32 ? 32 : type <= BF16 ? 16 : 8;
}

// 4-bit elements are addressed in pairs.
constexpr int size_of(Type type) { return (bits_of(type) + 7) / 8; }

const char* name_of(Type);

// Element `index` of an array whose elements are `bits` wide.
uint64_t get_bits(const uint8_t* array, int64_t index, int bits);
void set_bits(uint8_t* array, int64_t index, int bits, uint64_t value);

int64_t to_integer(Type, uint64_t bits);
uint64_t from_integer(Type, __int128 value, bool saturates);
double decode(Type, uint64_t bits);
uint64_t encode(Type, double value, Rounding = Rounding::R, bool saturates = false);
uint64_t encode(Type, const Scalar&);
double round_to_integer(double value, Rounding);
double flush_subnormal(Type, double value);

}  // namespace chip
