#include "host/base/convert.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "host/base/elements.h"
#include "host/base/minifloat_lanes.h"

namespace pypto {
namespace {

template <class To, class From, bool TiesAway = false>
void convert_vectors(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    char* to = runs.to + line * runs.to_stride;
    const char* from = runs.from + line * runs.from_stride;
    const auto step = [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      auto value = load_lanes<From>(from + i * sizeof(From), count);
      if constexpr (TiesAway) {
        // Setting the lowest bit breaks a tie outwards, and changes no other result.
        value = value - value == 0 ? Floats(Words(value) | 1) : value;
      }
      store_lanes<To>(to + i * sizeof(To), value, count);
    };
    // GEMM widens its operands here. That is so little work per vector that the loop is unrolled.
    constexpr int64_t kStep = kCount<To>;
    int64_t done = 0;
    for (; sizeof(To) > sizeof(From) && done + 4 * kStep <= runs.length; done += 4 * kStep) {
      PYPTO_UNROLL
      for (int i = 0; i < 4; ++i) step(done + i * kStep, kStep);
    }
    for_each_vector<kStep>(runs.length - done,
                           [&](int64_t i, int64_t count) { step(done + i, count); });
  }
}

template <int Bytes>
PYPTO_INLINE void copy_short_lines(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    std::memcpy(runs.to + line * runs.to_stride, runs.from + line * runs.from_stride, Bytes);
  }
}

template <int Size>
void copy_bits(const Runs& given) {
  Runs runs = given.local_copy();
  runs.length *= Size;
  // These are the widths of fractals, and so the commonest short lines.
  if (runs.length == 32) return copy_short_lines<32>(runs);
  if (runs.length == 64) return copy_short_lines<64>(runs);
  convert_vectors<std::uint8_t, std::uint8_t>(runs);
}

void extend_int8(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    const auto* from = reinterpret_cast<const std::int8_t*>(runs.from + line * runs.from_stride);
    std::copy_n(from, runs.length,
                reinterpret_cast<std::int32_t*>(runs.to + line * runs.to_stride));
  }
}

void int32_to_float(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    for_each_vector<kLanes>(runs.length, [&](int64_t i, int64_t count) {
      const Ints whole =
          load_lanes<std::int32_t>(runs.from + line * runs.from_stride + 4 * i, count);
      store_lanes<float>(runs.to + line * runs.to_stride + 4 * i,
                         __builtin_convertvector(whole, Floats), count);
    });
  }
}

// Every byte is exact in fp16.
template <bool IsSigned>
void bytes_to_half(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    const char* from = runs.from + line * runs.from_stride;
    for_each_vector<kLanes>(runs.length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      const Ints bytes = Ints(extend(load_bytes<Vector<std::uint8_t, kLanes>>(from + i, count)));
      const Ints whole = IsSigned ? (bytes ^ 128) - 128 : bytes;
      store_lanes<Fp16>(runs.to + line * runs.to_stride + 2 * i,
                        __builtin_convertvector(whole, Floats), count);
    });
  }
}

// Few CPUs have vector instructions for these two.
float int64_to_float(int64_t whole) { return float(whole); }

int64_t truncate_to_int64(float x) {
  return x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : x == x ? int64_t(x) : 0;
}

template <class To, class From, To (*convert)(From)>
void convert_each(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    const auto* from = reinterpret_cast<const From*>(runs.from + line * runs.from_stride);
    std::transform(from, from + runs.length, reinterpret_cast<To*>(runs.to + line * runs.to_stride),
                   [](From x) { return convert(x); });
  }
}

template <DataType From>
void minifloat_to_float(const Runs& given) {
  const Runs runs = given.local_copy();
  const float* values = minifloat_values(From);
  for (int64_t line = 0; line < runs.lines; ++line) {
    const auto* from = reinterpret_cast<const std::uint8_t*>(runs.from + line * runs.from_stride);
    float* to = reinterpret_cast<float*>(runs.to + line * runs.to_stride);
    for (int64_t i = 0; i < runs.length; ++i) to[i] = values[from[i]];
  }
}

template <class Format>
void fp8_to_float(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    const char* from = runs.from + line * runs.from_stride;
    for_each_vector<kLanes>(runs.length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      const Words codes = extend(load_bytes<Vector<std::uint8_t, kLanes>>(from + i, count));
      store_lanes<float>(runs.to + line * runs.to_stride + 4 * i, Format::decode(codes), count);
    });
  }
}

// Keeps the low byte of each word that `encode` gives.
template <class From, Words (*encode)(Floats)>
void float_to_bytes(const Runs& given) {
  const Runs runs = given.local_copy();
  for (int64_t line = 0; line < runs.lines; ++line) {
    const char* from = runs.from + line * runs.from_stride;
    for_each_vector<kLanes>(runs.length, [&](int64_t i, int64_t count) {
      const Words words = encode(load_lanes<From>(from + i * sizeof(From), count));
      store_bytes(runs.to + line * runs.to_stride + i,
                  __builtin_convertvector(words, Vector<std::uint8_t, kLanes>), count);
    });
  }
}

// A value past the largest takes the next code. NaN has no sign.
template <class Format>
Words encode_fp8(Floats values) {
  const Words codes = Format::encode(values, Format::kLargest + 1);
  return values != values || codes == 0xff ? Words{} + 0x7f : codes;
}

// The sum's last place is 1, so its low byte is the rounded value.
template <int Least, int Most>
Words encode_byte(Floats values) {
  const Floats least = splat(Least), most = splat(Most);
  const Floats clamped = values < least ? least : values > most ? most : values;
  return values == values ? Words(clamped + 0x1.8p23f) : Words{};
}

float round_to_format(Exact value, DataType format, RoundMode mode) {
  if (is_minifloat(format)) {
    return decode_minifloat(encode_minifloat(float(value), format, mode), format);
  }
  if (value == 0 || !std::isfinite(value)) return float(value);
  const bool is_fp16 = format == DataType::FP16;
  const int precision = is_fp16 ? 10 : format == DataType::BF16 ? 7 : 23;
  const int exponent = std::max(std::ilogb(value), is_fp16 ? -14 : -126) - precision;
  const Exact rounded = std::ldexp(round_to_whole(std::ldexp(value, -exponent), mode), exponent);

  const Exact largest = std::ldexp(2 - std::ldexp(1.0L, -precision), is_fp16 ? 15 : 127);
  const bool rounds_inwards = mode == RoundMode::CAST_TRUNC || mode == RoundMode::CAST_ODD ||
                              mode == (value > 0 ? RoundMode::CAST_FLOOR : RoundMode::CAST_CEIL);
  return float(rounds_inwards ? std::clamp(rounded, -largest, largest) : rounded);
}

// Integers saturate, and NaN becomes zero.
Scalar round_to_integer(Exact value, DataType dtype, RoundMode mode) {
  return with_type(dtype, [&](auto type) {
    using T = std::conditional_t<std::is_integral_v<decltype(type)>, decltype(type), int64_t>;
    const Exact lowest = std::numeric_limits<T>::min(), highest = std::numeric_limits<T>::max();
    return integer(value == value ? T(std::clamp(round_to_whole(value, mode), lowest, highest))
                                  : 0);
  });
}

}  // namespace

Exact round_to_whole(Exact value, RoundMode mode) {
  switch (mode) {
    case RoundMode::CAST_ROUND:
      return std::round(value);
    case RoundMode::CAST_FLOOR:
      return std::floor(value);
    case RoundMode::CAST_CEIL:
      return std::ceil(value);
    case RoundMode::CAST_TRUNC:
      return std::trunc(value);
    case RoundMode::CAST_ODD: {
      const Exact whole = std::trunc(value);
      return whole == value || std::fmod(whole, 2) != 0 ? whole : whole + (value < 0 ? -1 : 1);
    }
    default:
      return std::nearbyint(value);
  }
}

Converter::Converter(DataType to, DataType from, RoundMode mode)
    : to_(to), from_(from), mode_(mode) {
  const bool to_nearest = mode == RoundMode::CAST_NONE || mode == RoundMode::CAST_RINT;
  if (to == from) {
    fast_ = with_type(to, [](auto type) { return &copy_bits<sizeof(type)>; });
  } else if (to == DataType::FP8E4M3FN && from == DataType::FP32 && to_nearest) {
    fast_ = float_to_bytes<float, encode_fp8<E4m3Lanes>>;
  } else if (to == DataType::FP8E5M2 && from == DataType::FP32 && to_nearest) {
    fast_ = float_to_bytes<float, encode_fp8<E5m2Lanes>>;
  } else if (to == DataType::INT8 && from == DataType::FP16 && to_nearest) {
    fast_ = float_to_bytes<Fp16, encode_byte<-128, 127>>;
  } else if (to == DataType::UINT8 && from == DataType::FP16 && to_nearest) {
    fast_ = float_to_bytes<Fp16, encode_byte<0, 255>>;
  } else if (to == DataType::FP16 && (from == DataType::INT8 || from == DataType::UINT8)) {
    fast_ = from == DataType::INT8 ? bytes_to_half<true> : bytes_to_half<false>;
  } else if (to == DataType::INT64 && from == DataType::FP32 && mode == RoundMode::CAST_TRUNC) {
    fast_ = convert_each<int64_t, float, truncate_to_int64>;
  } else if (to == DataType::FP32 && from == DataType::INT64 && to_nearest) {
    fast_ = convert_each<float, int64_t, int64_to_float>;
  } else if (is_minifloat(from) || is_minifloat(to)) {
    if (to != DataType::FP32) return;
    if (from == DataType::FP8E4M3FN) fast_ = fp8_to_float<E4m3Lanes>;
    if (from == DataType::FP8E5M2) fast_ = fp8_to_float<E5m2Lanes>;
    if (from == DataType::FP4E2M1) fast_ = minifloat_to_float<DataType::FP4E2M1>;
    if (from == DataType::FP4E1M2) fast_ = minifloat_to_float<DataType::FP4E1M2>;
    if (from == DataType::HF8) fast_ = minifloat_to_float<DataType::HF8>;
  } else if (is_float(from) && to == DataType::FP32) {
    fast_ =
        with_float_type(from, [](auto type) { return &convert_vectors<float, decltype(type)>; });
  } else if (is_float(to) && from == DataType::FP32 && to_nearest) {
    fast_ = with_float_type(to, [](auto type) { return &convert_vectors<decltype(type), float>; });
  } else if (is_float(to) && from == DataType::FP32 && mode == RoundMode::CAST_ROUND) {
    fast_ = with_float_type(to, [](auto t) { return &convert_vectors<decltype(t), float, true>; });
  } else if (to == DataType::FP32 && from == DataType::INT32 && to_nearest) {
    fast_ = int32_to_float;
  } else if (to == DataType::INT32 && from == DataType::INT8) {
    fast_ = extend_int8;
  }
}

void Converter::convert_slowly(const Runs& runs) const {
  for (int64_t line = 0; line < runs.lines; ++line) {
    for (int64_t i = 0; i < runs.length; ++i) {
      const Scalar source =
          read_element(runs.from + line * runs.from_stride + i * size_of(from_), from_);
      const Exact value =
          from_ == DataType::UINT64 ? source.as<std::uint64_t>() : source.as<Exact>();
      write_element(runs.to + line * runs.to_stride + i * size_of(to_), to_,
                    is_float(to_) ? real(round_to_format(value, to_, mode_))
                                  : round_to_integer(value, to_, mode_));
    }
  }
}

}  // namespace pypto
