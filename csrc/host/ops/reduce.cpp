// Reductions and broadcasts along one axis of a row-major tile, and rearrangements.
#include <limits>

#include "host/base/elements.h"
#include "host/base/step.h"
#include "host/base/subnormals.h"
#include "host/chip/core.h"
#include "host/elementwise/table.h"
#include "host/ops/elementwise.h"

namespace pypto {
namespace {

thread_local Storage spare_rows, normal_rows[2];

// Reduces rare dtypes and functions, by combining the rows of `src` and rounding at each step.
void reduce_slowly(const View& out, const View& src, op::Binary function) {
  const View staged{spare_rows.reserve(src.rows * src.cols * size_of(src.dtype)), src.dtype,
                    src.rows, src.cols, src.cols};
  copy(staged, src);
  const View total = staged.part(0, 0, 1, src.cols);
  for (int64_t row = 1; row < src.rows; ++row)
    apply(function, total, total, staged.part(row, 0, 1, src.cols));
  copy(out, total);
}

void reduce_into(const View& target, const View& source, bool by_row, op::Binary function) {
  if (function == op::mul || !is_float(source.dtype) || is_minifloat(source.dtype)) {
    return by_row ? reduce_slowly(target.transposed(), source.transposed(), function)
                  : reduce_slowly(target, source, function);
  }
  elementwise_part_for(source.dtype).reduce(target, source, by_row, function);
}

// One whole vector for each row, holding that row's value in every lane.
Input repeat_per_row(const View& values) {
  char* const repeated = spare_rows.reserve(values.rows * kVectorBytes);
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
  const auto work = [axis, function](const View& to, const View& from) {
    reduce_into(to, from, axis == op::row, function);
  };
  run_step(work, target, source);
}

// As in maximum and minimum, a NaN wins.
void reduce(Core& core, op::Axis axis, op::Search function, TileRef out, TileRef src, TileRef) {
  const View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  if (source.empty()) return;
  const bool by_row = axis == op::row;
  const View target = core.write(*out, by_row ? source.rows : 1, by_row ? 1 : source.cols);
  const auto value_at = [&](int64_t line, int64_t i) {
    const char* element = by_row ? source.at(line, i) : source.at(i, line);
    return read_element(element, source.dtype).as<double>() * (function == op::argmax ? 1 : -1);
  };
  for (int64_t line = 0; line < target.length(); ++line) {
    std::int32_t where = 0;
    double best = value_at(line, 0);
    for (int64_t i = 1; i < (by_row ? source.cols : source.rows) && best == best; ++i) {
      const double value = value_at(line, i);
      if (value <= best) continue;
      best = value;
      where = i;
    }
    store_bytes(target.at(0, line), where);
  }
}

void expand(Core& core, op::Axis axis, op::Binary function, TileRef out, TileRef src,
            TileRef line) {
  View source = core.read(*src, out->valid_rows, out->valid_cols).view;
  if (source.empty()) return;
  const bool by_row = axis == op::row;
  View values = core.read(*line, by_row ? source.rows : 1, by_row ? 1 : source.cols).view;
  const bool flushes = core.launch.trace && function == op::div;
  if (flushes) {
    source = flushed(source, normal_rows[0]);
    values = flushed(values, normal_rows[1]);
  }
  values.line_stride = 0;
  const auto work = [axis, function](const View& to, const View& from, const View& repeated) {
    apply(function, to, from, axis == op::row ? repeat_per_row(repeated) : Input(repeated));
  };
  const View target = core.write(*out, source.rows, source.cols);
  run_step(work, target, source, values);
  if (flushes) flush_subnormals(target);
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
  const auto work = [start](const View& to) {
    char* const first = to.at(0, 0);
    for (int64_t i = 0, count = to.rows * to.cols; i < count; ++i)
      store_bytes(first + 4 * i, static_cast<std::int32_t>(start + i));
  };
  run_step(work, core.write(*out, out->valid_rows, out->valid_cols));
}

void transpose(Core& core, TileRef out, TileRef src) {
  const View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  copy(core.write(*out, source.cols, source.rows), source.transposed());
}

}  // namespace pypto
