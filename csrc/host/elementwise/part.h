// The loops of elementwise ops and reductions, built once for each dtype: see base/dtype_table.h.
#pragma once

#include "host/base/shuffle.h"
#include "host/elementwise/lane_reduce.h"
#include "host/elementwise/table.h"

namespace pypto {

template <class T>
constexpr bool kIsFloat = std::is_same_v<typename Lanes<T>::Value, Floats>;

// Calls `function` with `value`, which is at most Last, as a compile-time constant.
template <class Enum, Enum Last, class Function>
void with_constant(Enum value, Function function) {
  if (value == Last) return function(std::integral_constant<Enum, Last>{});
  if constexpr (Last > 0) with_constant<Enum, Enum(Last - 1)>(value, function);
}

template <class T>
void map_unary(op::Unary function, const View& out, Input src) {
  constexpr op::Unary kLast = kIsFloat<T> ? op::Unary(op::kUnaryCount - 1) : op::relu;
  with_constant<op::Unary, kLast>(function, [&](auto chosen) {
    map<T>(out, [](auto x) { return lanewise<decltype(chosen)::value>(x); }, src);
  });
}

template <class T>
void map_bitwise(op::Binary function, const View& out, Input left, Input right) {
  for (int64_t line = 0; line < out.lines(); ++line) {
    T* const to = reinterpret_cast<T*>(out.at(line, 0));
    for (int64_t i = 0, length = out.length(); i < length; ++i)
      to[i] = bitwise(function, load_bytes<T>(left.at<T>(line, i)),
                      load_bytes<T>(right.at<T>(line, i)));
  }
}

template <class T>
void map_binary(op::Binary function, const View& out, Input left, Input right) {
  if constexpr (!kIsFloat<T>) {
    if (function >= op::and_) return map_bitwise<T>(function, out, left, right);
  }
  with_constant<op::Binary, op::Binary(op::and_ - 1)>(function, [&](auto chosen) {
    const auto combine = [](auto a, auto b) { return lanewise<decltype(chosen)::value>(a, b); };
    map<T>(out, combine, left, right);
  });
}

template <class V>
PYPTO_INLINE std::uint64_t bits_of(V lanes) {
  if constexpr (sizeof(lanes[0]) == 4) return lane_bits(Ints(lanes));
#if defined(__AVX512F__)
  if constexpr (sizeof(lanes[0]) == 1) return _mm512_movepi8_mask(__m512i(lanes));
#elif defined(__AVX2__)
  if constexpr (sizeof(lanes[0]) == 1) return std::uint32_t(_mm256_movemask_epi8(__m256i(lanes)));
#endif
  std::uint64_t bits = 0;
  for (unsigned i = 0; i < sizeof(V) / sizeof(lanes[0]); ++i)
    bits |= std::uint64_t(lanes[i] & 1) << i;
  return bits;
}

template <class V>
PYPTO_INLINE V choose(std::uint64_t bits, V if_set, V if_clear) {
  if constexpr (sizeof(if_set[0]) == 4) {
    return bit_lanes(bits) ? if_set : if_clear;
  } else {
    for (unsigned i = 0; i < sizeof(V) / sizeof(if_set[0]); ++i) {
      if (bits >> i & 1) if_clear[i] = if_set[i];
    }
    return if_clear;
  }
}

// Calls `visit(row, start, length)` for the columns that each 64 bits of a mask stand for.
template <class Visit>
void for_each_mask_word(const View& data, Visit visit) {
  for (int64_t row = 0; row < data.rows; ++row) {
    for (int64_t start = 0; start < data.cols; start += 64)
      visit(row, start, std::min<int64_t>(64, data.cols - start));
  }
}

template <class T>
void compare_into(const View& bits, op::Compare function, const View& first, Input b) {
  const Input a = first;
  for_each_mask_word(first, [&](int64_t row, int64_t start, int64_t length) {
    std::uint64_t word = 0;
    for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      word |= bits_of(holds(function, a.load<T>(row, start + i, count),
                            b.load<T>(row, start + i, count)))
              << i;
    });
    store_bytes(bits.at(row, start / 8), word, (length + 7) / 8);
  });
}

template <class T>
void select_into(const View& target, const View& bits, const View& first, Input b) {
  const Input a = first;
  for_each_mask_word(first, [&](int64_t row, int64_t start, int64_t length) {
    const auto word = load_bytes<std::uint64_t>(bits.at(row, start / 8), (length + 7) / 8);
    char* const line = target.at(row, start);
    for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      const auto chosen =
          choose(word >> i, a.load<T>(row, start + i, count), b.load<T>(row, start + i, count));
      store_lanes<T>(line + i * sizeof(T), chosen, count);
    });
  });
}

// Reduces one line to a vector of partial results, whose lanes are still to be combined.
template <class T, class Function>
PYPTO_INLINE auto reduce_line(const T* line, int64_t length, typename Lanes<T>::Value neutral,
                              Function combine) {
  constexpr int64_t kStep = kCount<T>;
  auto total = neutral;
  int64_t i = 0;
  const auto at = [&](int part) PYPTO_LAMBDA { return load_lanes<T>(line + i + part * kStep); };
  for (; i + kParts * kStep <= length; i += kParts * kStep)
    total = combine(total, tree(at, combine));
  for (; i + kStep <= length; i += kStep) total = combine(total, at(0));
  if (i == length) return total;
  return combine(total, first_lanes(load_lanes<T>(line + i, length - i), length - i, neutral));
}

template <class T, op::Binary Function>
void reduce_rows(const View& out, const View& src) {
  Floats partials[kLanes];
  for_each_vector<kLanes>(src.rows, [&](int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const T* line = reinterpret_cast<const T*>(src.at(first + i, 0));
      const Floats neutral = Function == op::add ? Floats{} : splat(load_lanes<T>(line, 1)[0]);
      partials[i] = reduce_line(line, src.cols, neutral, kCombine<Function>);
    }
    if (count == kLanes) return store_lanes<T>(out.at(0, first), reduce_each<Function>(partials));
    for (int64_t i = 0; i < count; ++i)
      store_lanes<T>(out.at(0, first + i), reduce_lanes<Function>(partials[i]), 1);
  });
}

template <class T, class Function>
void reduce_columns(const View& out, const View& src, Function combine) {
  for_each_vector<kCount<T>>(src.cols, [&](int64_t col, int64_t count) {
    auto total = load_lanes<T>(src.at(0, col), count);
    for (int64_t row = 1; row < src.rows; ++row) {
      total = combine(total, load_lanes<T>(src.at(row, col), count));
    }
    store_lanes<T>(out.at(0, col), total, count);
  });
}

template <class T, op::Binary Function>
void reduce_along(const View& target, const View& source, bool by_row) {
  if (by_row) return reduce_rows<T, Function>(target, source);
  reduce_columns<T>(target, source, kCombine<Function>);
}

template <class T>
void reduce_floats(const View& target, const View& source, bool by_row, op::Binary function) {
  if (function == op::add) return reduce_along<T, op::add>(target, source, by_row);
  if (function == op::maximum) return reduce_along<T, op::maximum>(target, source, by_row);
  reduce_along<T, op::minimum>(target, source, by_row);
}

template <class T>
bool install_elementwise(DataType dtype) {
  ElementwisePart part{map_unary<T>, map_binary<T>, compare_into<T>, select_into<T>, nullptr};
  if constexpr (kIsFloat<T>) part.reduce = reduce_floats<T>;
  return install(dtype, part);
}

}  // namespace pypto
