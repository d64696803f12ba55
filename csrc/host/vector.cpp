// The elementwise tile ops. The 16-bit floats are computed in fp32 and rounded once.
#include "host/vector.h"

#include "host/convert.h"
#include "host/core.h"
#include "host/elements.h"
#include "host/functions.h"
#include "host/pairs.h"
#include "host/recording.h"
#include "host/shuffle.h"

namespace pypto {
namespace {

thread_local Storage unpacked, converted;

template <class T, class Function, class... Inputs>
void map(const View& view, Function function, Inputs... inputs) {
  const int64_t lines = view.lines(), length = view.length(), line_bytes = view.line_bytes();
  char* out = view.data;
  for (int64_t line = 0; line < lines; ++line, out += line_bytes) {
    for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      store_lanes<T>(out + i * sizeof(T), function(inputs.template load<T>(line, i, count)...),
                     count);
    });
  }
}

template <class T>
void map_integers(const View& out, op::Binary function, Input left, Input right) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t line = 0; line < out.lines(); ++line) {
      T* const to = reinterpret_cast<T*>(out.at(line, 0));
      for (int64_t i = 0, length = out.length(); i < length; ++i)
        to[i] = bitwise(function, load_bytes<T>(left.at<T>(line, i)),
                        load_bytes<T>(right.at<T>(line, i)));
    }
  }
}

void cast_pairs(Core& core, const Tile& out, const Tile& src, RoundMode mode) {
  const int64_t rows = out.valid_rows, cols = out.valid_cols;
  const View source = holds_pairs(src) ? read_codes(core, src, rows, cols, unpacked)
                                       : core.read(src, rows, cols).view;
  if (!holds_pairs(out)) return copy(core.write(out, rows, cols), source, mode);
  const View codes{converted.reserve(rows * cols), out.type.dtype, rows, cols, cols};
  copy(codes, source, mode);
  pack(write_pairs(core, out, rows, cols), codes);
}

// Calls `function` with `value`, which is at most Last, as a compile-time constant.
template <class Enum, Enum Last, class Function>
void with_constant(Enum value, Function function) {
  if (value == Last) return function(std::integral_constant<Enum, Last>{});
  if constexpr (Last > 0) with_constant<Enum, Enum(Last - 1)>(value, function);
}

void repeat(char (&vector)[kVectorBytes], DataType dtype, Scalar value) {
  write_element(vector, dtype, value);
  for (int64_t filled = size_of(dtype); filled < kVectorBytes; filled *= 2) {
    std::memcpy(vector + filled, vector, filled);
  }
}

// The second operand of an op is a tile's view, or else a scalar, whose view has no data.
View read_second(Core& core, const Operand& operand, const View& like) {
  return operand.tile ? core.read(*operand.tile, like.rows, like.cols).view
                      : View(nullptr, like.dtype);
}

class SecondOperand {
 public:
  SecondOperand(const View& view, Scalar scalar) {
    if (view.data) {
      input_ = view;
    } else {
      repeat(repeated_, view.dtype, scalar);
    }
  }
  SecondOperand(const SecondOperand&) = delete;
  operator Input() const { return input_; }

 private:
  char repeated_[kVectorBytes] = {};
  Input input_{repeated_};
};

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

void compare_into(const View& bits, op::Compare function, const View& first, Input b) {
  with_type(first.dtype, [&, a = Input(first)](auto type) {
    using T = decltype(type);
    for_each_mask_word(first, [&](int64_t row, int64_t start, int64_t length) {
      std::uint64_t word = 0;
      for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
        word |= bits_of(holds(function, a.load<T>(row, start + i, count),
                              b.load<T>(row, start + i, count)))
                << i;
      });
      store_bytes(bits.at(row, start / 8), word, (length + 7) / 8);
    });
  });
}

void select_into(const View& target, const View& bits, const View& first, Input b) {
  with_type(first.dtype, [&, a = Input(first)](auto type) {
    using T = decltype(type);
    for_each_mask_word(first, [&](int64_t row, int64_t start, int64_t length) {
      const auto word = load_bytes<std::uint64_t>(bits.at(row, start / 8), (length + 7) / 8);
      char* const line = target.at(row, start);
      for_each_vector<kCount<T>>(length, [&](int64_t i, int64_t count) PYPTO_LAMBDA {
        const auto chosen =
            choose(word >> i, a.load<T>(row, start + i, count), b.load<T>(row, start + i, count));
        store_lanes<T>(line + i * sizeof(T), chosen, count);
      });
    });
  });
}

}  // namespace

void fill(const View& out, Scalar value) {
  char repeated[kVectorBytes];
  repeat(repeated, out.dtype, value);
  with_type(out.dtype, [&](auto type) {
    map<decltype(type)>(out, [](auto x) { return x; }, Input(repeated));
  });
}

void apply(op::Unary function, const View& out, Input src) {
  with_type(out.dtype, [&](auto type) {
    with_constant<op::Unary, op::Unary(op::kUnaryCount - 1)>(function, [&](auto chosen) {
      using V = typename Lanes<decltype(type)>::Value;
      if constexpr (chosen <= op::relu || std::is_same_v<V, Floats>) {
        map<decltype(type)>(out, [](V x) { return lanewise<decltype(chosen)::value>(x); }, src);
      }
    });
  });
}

void apply(op::Binary function, const View& out, Input left, Input right) {
  with_type(out.dtype, [&](auto type) {
    if (function >= op::and_) return map_integers<decltype(type)>(out, function, left, right);
    with_constant<op::Binary, op::Binary(op::and_ - 1)>(function, [&](auto chosen) {
      const auto combine = [](auto a, auto b) { return lanewise<decltype(chosen)::value>(a, b); };
      map<decltype(type)>(out, combine, left, right);
    });
  });
}

// Sources are read before the destination is claimed, because the two may be one tile.

void unary(Core& core, op::Unary function, TileRef out, TileRef src) {
  const View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  const auto work = [function](const View& to, const View& from) { apply(function, to, from); };
  perform(work, core.write(*out, source.rows, source.cols), source);
}

void binary(Core& core, op::Binary function, TileRef out, TileRef left, Operand right) {
  const View first = core.read(*left, out->valid_rows, out->valid_cols).view;
  const View second = read_second(core, right, first);
  const auto work = [function, scalar = right.scalar](const View& to, const View& a,
                                                      const View& b) {
    apply(function, to, a, SecondOperand(b, scalar));
  };
  perform(work, core.write(*out, first.rows, first.cols), first, second);
}

void expands(Core& core, TileRef out, Scalar value) {
  perform([value](const View& to) { fill(to, value); },
          core.write(*out, out->valid_rows, out->valid_cols));
}

void cast(Core& core, TileRef out, TileRef src, RoundMode mode) {
  if (holds_pairs(*out) || holds_pairs(*src)) return cast_pairs(core, *out, *src, mode);
  const View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  const View target = core.write(*out, source.rows, source.cols);
  if (source.dtype != DataType::FP32 || target.dtype != DataType::FP32)
    return copy(target, source, mode);
  const auto to_whole = [mode](Floats x) {
    for (int i = 0; i < kLanes; ++i) x[i] = round_to_whole(x[i], mode);
    return x;
  };
  perform([to_whole](const View& to, const View& from) { map<float>(to, to_whole, Input(from)); },
          target, source);
}

void compare(Core& core, op::Compare function, TileRef mask, TileRef left, Operand right) {
  const View first = core.read(*left, left->valid_rows, left->valid_cols).view;
  const View second = read_second(core, right, first);
  const auto work = [function, scalar = right.scalar](const View& to, const View& a,
                                                      const View& b) {
    compare_into(to, function, a, SecondOperand(b, scalar));
  };
  perform(work, core.write(*mask, first.rows, round_up(first.cols, 8) / 8), first, second);
}

void select(Core& core, TileRef out, TileRef mask, TileRef left, Operand right, TileRef) {
  const View first = core.read(*left, out->valid_rows, out->valid_cols).view;
  const View second = read_second(core, right, first);
  const View bits = core.read(*mask, first.rows, round_up(first.cols, 8) / 8).view;
  const auto work = [scalar = right.scalar](const View& to, const View& choices, const View& a,
                                            const View& b) {
    select_into(to, choices, a, SecondOperand(b, scalar));
  };
  perform(work, core.write(*out, first.rows, first.cols), bits, first, second);
}

}  // namespace pypto
