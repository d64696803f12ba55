// Reductions and broadcasts along one axis of a row-major tile, and rearrangements.
#include <limits>

#include "host/core.h"
#include "host/elements.h"
#include "host/vector.h"

namespace pypto {
namespace {

thread_local Storage staging;

// Combines a vector's lanes pairwise, of which only the first `count` hold values.
template <class V, class Function>
PYPTO_INLINE auto fold_lanes(V lanes, int64_t count, Function combine) {
  constexpr int64_t kWidth = sizeof(V) / sizeof(lanes[0]);
  if constexpr (kWidth == 1) {
    return lanes[0];
  } else {
    using Half = Vector<std::decay_t<decltype(lanes[0])>, sizeof(V) / 2>;
    Half low = load_bytes<Half>(&lanes);
    const Half high = load_bytes<Half>(reinterpret_cast<const char*>(&lanes) + sizeof(Half));
    if (count == kWidth) return fold_lanes(Half(combine(low, high)), kWidth / 2, combine);
    const Half both = combine(low, high);
    for (int64_t i = 0; i < count - kWidth / 2; ++i) low[i] = both[i];
    return fold_lanes(low, std::min(count, kWidth / 2), combine);
  }
}

template <class T, class Function>
void reduce_rows(const View& out, const View& src, Function combine) {
  using V = typename Lanes<T>::Value;
  constexpr int64_t kStep = kCount<T>;
  const int64_t whole = src.cols / kStep * kStep, rest = src.cols % kStep;
  for (int64_t row = 0; row < src.rows; ++row) {
    const T* line = reinterpret_cast<const T*>(src.at(row, 0));
    V result = {};
    if (whole) {
      V total = load_lanes<T>(line);
      int64_t i = kStep;
      // Pairs are combined first, which halves both the chain of latencies and its rounding.
      for (; i + kStep < whole; i += 2 * kStep) {
        total =
            combine(total, V(combine(load_lanes<T>(line + i), load_lanes<T>(line + i + kStep))));
      }
      if (i < whole) total = combine(total, load_lanes<T>(line + i));
      result[0] = fold_lanes(total, kStep, combine);
    }
    if (rest) {
      const V tail = {fold_lanes(load_lanes<T>(line + whole, rest), rest, combine)};
      result = whole ? combine(result, tail) : tail;
    }
    store_lanes<T>(out.at(0, row), result, 1);
  }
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

// One whole vector for each row, holding that row's value in every lane.
Input repeat_per_row(const View& values) {
  char* const repeated = staging.reserve(values.rows * kVectorBytes);
  with_type(values.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < values.rows; ++row) {
      std::fill_n(reinterpret_cast<T*>(repeated + row * kVectorBytes), kVectorBytes / sizeof(T),
                  load_bytes<T>(values.at(0, row)));
    }
  });
  return Input(repeated, kVectorBytes);
}

}  // namespace

void reduce(Core& core, op::Axis axis, op::Binary function, TileRef out, TileRef src, TileRef) {
  const View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  if (source.empty()) return;
  const bool by_row = axis == op::row;
  const View target = core.write(*out, by_row ? source.rows : 1, by_row ? 1 : source.cols);
  with_type(source.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto combine) {
      by_row ? reduce_rows<T>(target, source, combine) : reduce_columns<T>(target, source, combine);
    };
    if (function == op::add) return run([](auto a, auto b) { return a + b; });
    function == op::maximum ? run(Maximum{}) : run(Minimum{});
  });
}

void expand(Core& core, op::Axis axis, op::Binary function, TileRef out, TileRef src,
            TileRef line) {
  const View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  if (source.empty()) return;
  const bool by_row = axis == op::row;
  View values = core.read(*line, by_row ? source.rows : 1, by_row ? 1 : source.cols).view;
  values.line_stride = 0;
  const Input second = by_row ? repeat_per_row(values) : Input(values);
  apply(function, core.write(*out, source.rows, source.cols), source, second);
}

void fillpad(Core& core, TileRef out, TileRef src, FillPadMode) {
  View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  source.dtype = out->type.dtype;
  const View target = core.write(*out, source.rows, source.cols);
  if (target.data != source.data) copy(target, source);

  const TileType& type = out->type;
  const Scalar padding = with_type(type.dtype, [&](auto element) {
    using T = decltype(element);
    if (type.pad == TilePad::zero) return integer(0);
    if constexpr (std::is_integral_v<T>) {
      return integer(type.pad == TilePad::max ? std::numeric_limits<T>::max()
                                              : std::numeric_limits<T>::min());
    } else {
      return real(type.pad == TilePad::max ? __builtin_inff() : -__builtin_inff());
    }
  });
  fill(core.write(*out, source.rows, type.cols - source.cols, 0, source.cols), padding);
  fill(core.write(*out, type.rows - source.rows, type.cols, source.rows, 0), padding);
}

void fill_index(Core& core, TileRef out, int64_t start) {
  const View target = core.write(*out, out->valid_rows, out->valid_cols);
  for (int64_t i = 0; i < target.rows * target.cols; ++i) {
    store_bytes(target.at(0, i), static_cast<std::int32_t>(start + i));
  }
}

void transpose(Core& core, TileRef out, TileRef src) {
  const View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  copy(core.write(*out, source.cols, source.rows), source.transposed());
}

}  // namespace pypto
