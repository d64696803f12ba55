// The elementwise tile ops. The 16-bit floats are computed in fp32 and rounded once.
#include "host/vector.h"

#include "host/core.h"
#include "host/elements.h"
#include "host/functions.h"

namespace pypto {
namespace {

template <class T, class Function, class... Inputs>
void map(const View& view, Function function, Inputs... inputs) {
  const int64_t lines = view.lines(), length = view.length(), line_bytes = view.line_bytes();
  char* out = view.data;
  for (int64_t line = 0; line < lines; ++line, out += line_bytes) {
    for_each_vector<kCount<T>>(
        length, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
          store_lanes<T>(out + i * sizeof(T), function(inputs.template load<T>(line, i, count)...),
                         count);
        });
  }
}

template <class V>
PYPTO_INLINE V divide(V a, V b) {
  if constexpr (std::is_same_v<V, Floats>) {
    return a / b;
  } else {
    using T = std::decay_t<decltype(a[0])>;
    for (unsigned i = 0; i < sizeof(V) / sizeof(T); ++i)
      a[i] = b[i] ? quotient<T>(a[i], b[i]) : T(-1);
    return a;
  }
}

template <class V>
PYPTO_INLINE V magnitude(V x) {
  if constexpr (std::is_same_v<V, Floats>) {
    return Floats(Words(x) & 0x7fffffff);
  } else {
    return x < V{} ? -x : x;
  }
}

void repeat(char (&vector)[kVectorBytes], DataType dtype, Scalar value) {
  write_element(vector, dtype, value);
  for (int64_t filled = size_of(dtype); filled < kVectorBytes; filled *= 2) {
    std::memcpy(vector + filled, vector, filled);
  }
}

// The second operand of an op, which holds a scalar in the op's dtype.
class SecondOperand {
 public:
  SecondOperand(Core& core, const Operand& operand, const View& like) {
    if (operand.tile) {
      input_ = core.read(*operand.tile, like.rows, like.cols).view;
    } else {
      repeat(repeated_, like.dtype, operand.scalar);
    }
  }
  SecondOperand(const SecondOperand&) = delete;
  operator Input() const { return input_; }

 private:
  char repeated_[kVectorBytes] = {};
  Input input_{repeated_};
};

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
    using T = decltype(type);
    using V = typename Lanes<T>::Value;
    if (function == op::abs) return map<T>(out, [](V x) { return magnitude(x); }, src);
    if (function == op::neg) return map<T>(out, [](V x) { return -x; }, src);
    if (function == op::relu) return map<T>(out, [](V x) { return x < V{} ? V{} : x; }, src);
    if constexpr (std::is_same_v<V, Floats>) {
      if (function == op::exp) return map<T>(out, [](V x) { return exponential(x); }, src);
      if (function == op::log) return map<T>(out, [](V x) { return each_lane(x, logf); }, src);
      if (function == op::sqrt) return map<T>(out, [](V x) { return square_root(x); }, src);
      if (function == op::rsqrt) return map<T>(out, [](V x) { return 1 / square_root(x); }, src);
      if (function == op::recip) return map<T>(out, [](V x) { return 1 / x; }, src);
    }
  });
}

void apply(op::Binary function, const View& out, Input left, Input right) {
  with_type(out.dtype, [&](auto type) {
    using T = decltype(type);
    using V = typename Lanes<T>::Value;
    const auto run = [&](auto lanewise) { map<T>(out, lanewise, left, right); };
    switch (function) {
      case op::add:
        return run([](V a, V b) { return a + b; });
      case op::sub:
        return run([](V a, V b) { return a - b; });
      case op::mul:
        return run([](V a, V b) { return a * b; });
      case op::div:
        return run([](V a, V b) { return divide(a, b); });
      case op::maximum:
        return run(Maximum{});
      case op::minimum:
        return run(Minimum{});
    }
  });
}

// Sources are read before the destination is claimed, because the two may be one tile.

void unary(Core& core, op::Unary function, TileRef out, TileRef src) {
  const View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  apply(function, core.write(*out, source.rows, source.cols), source);
}

void binary(Core& core, op::Binary function, TileRef out, TileRef left, Operand right) {
  const View first = core.read(*left, out->valid_rows, out->valid_cols).view;
  const SecondOperand second(core, right, first);
  apply(function, core.write(*out, first.rows, first.cols), first, second);
}

void expands(Core& core, TileRef out, Scalar value) {
  fill(core.write(*out, out->valid_rows, out->valid_cols), value);
}

void cast(Core& core, TileRef out, TileRef src, RoundMode mode) {
  const View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  copy(core.write(*out, source.rows, source.cols), source, mode);
}

void compare(Core& core, op::Compare function, TileRef mask, TileRef left, Operand right) {
  const View first = core.read(*left, left->valid_rows, left->valid_cols).view;
  const SecondOperand second(core, right, first);
  const View bits = core.write(*mask, first.rows, round_up(first.cols, 8) / 8);
  with_type(first.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < first.rows; ++row) {
      char* const line = bits.at(row, 0);
      std::memset(line, 0, bits.cols);
      for_each_vector<kCount<T>>(first.cols, [&](int64_t i, int64_t count) {
        const auto lanes = holds(function, Input(first).load<T>(row, i, count),
                                 Input(second).load<T>(row, i, count));
        for (int64_t j = 0; j < count; ++j)
          line[(i + j) / 8] |= char((lanes[j] & 1) << (i + j) % 8);
      });
    }
  });
}

void select(Core& core, TileRef out, TileRef mask, TileRef left, Operand right, TileRef) {
  const View first = core.read(*left, out->valid_rows, out->valid_cols).view;
  const SecondOperand second(core, right, first);
  const View bits = core.read(*mask, first.rows, round_up(first.cols, 8) / 8).view;
  const View target = core.write(*out, first.rows, first.cols);
  with_type(first.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < first.rows; ++row) {
      const char* const line = bits.at(row, 0);
      for_each_vector<kCount<T>>(first.cols, [&](int64_t i, int64_t count) {
        auto chosen = Input(second).load<T>(row, i, count);
        const auto if_set = Input(first).load<T>(row, i, count);
        for (int64_t j = 0; j < count; ++j) {
          if (line[(i + j) / 8] >> (i + j) % 8 & 1) chosen[j] = if_set[j];
        }
        store_lanes<T>(target.at(row, i), chosen, count);
      });
    }
  });
}

}  // namespace pypto
