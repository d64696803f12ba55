// The floats of 8 and 4 bits, by their codes. A 4-bit code is in the low half of its byte.
#pragma once

#include "host/base/types.h"

namespace pypto {

// The value of each of the format's codes.
const float* minifloat_values(DataType format);

inline float decode_minifloat(std::uint8_t code, DataType format) {
  return minifloat_values(format)[code];
}

// Unless it `saturates`, a value past the largest becomes infinity, or NaN in E4M3 and E8M0. The
// 4-bit formats have neither: they always saturate, and make zero of NaN. E8M0 drops the sign.
std::uint8_t encode_minifloat(float value, DataType format, RoundMode mode, bool saturates = false);

// Of two 4-bit elements in a byte, the even one is in the low half.
inline std::uint8_t read_nibble(const char* bytes, int64_t index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

inline void write_nibble(char* bytes, int64_t index, std::uint8_t code) {
  const int shift = index % 2 * 4;
  bytes[index / 2] = char((bytes[index / 2] & ~(15 << shift)) | (code & 15) << shift);
}

}  // namespace pypto
