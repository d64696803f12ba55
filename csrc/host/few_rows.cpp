#include "host/few_rows.h"

#include "host/elements.h"

namespace pypto {
namespace {

constexpr int kColumns = 4;
constexpr int kScaledRows = 32;
constexpr int kMaxRows = kVectorBytes == 64 ? 4 : 2;

PYPTO_INLINE float sum_lanes(Floats value) {
  auto quarter = load_bytes<Vector<float, 16>>(&value);
  for (int i = 4; i < kLanes; i += 4)
    quarter += load_bytes<Vector<float, 16>>(reinterpret_cast<float*>(&value) + i);
  return (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
}

// For a right operand stored as [N, K]: dot products with its `columns`.
template <class T, int Rows>
void dot_block(const View& accumulator, const View& left, const View& columns, bool accumulates) {
  const char* a[Rows];
  const char* b[kColumns];
  for (int r = 0; r < Rows; ++r) a[r] = left.at(r, 0);
  // Past the last column it is repeated, and its sums are not stored.
  for (int c = 0; c < kColumns; ++c) b[c] = columns.at(std::min<int64_t>(c, columns.rows - 1), 0);
  const int64_t ahead = kColumns * columns.line_bytes();

  Floats sums[Rows][kColumns] = {};
  for_each_vector<kLanes>(left.cols, [&](int64_t k, int64_t count) PYPTO_LAMBDA {
    PYPTO_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      __builtin_prefetch(b[c] + k * sizeof(T) + ahead);
      const Floats column = load_lanes<T>(b[c] + k * sizeof(T), count);
      PYPTO_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][c] += load_lanes<T>(a[r] + k * sizeof(T), count) * column;
    }
  });

  PYPTO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PYPTO_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      if (c >= columns.rows) continue;
      char* out = accumulator.at(r, c);
      store_bytes(out, sum_lanes(sums[r][c]) + (accumulates ? load_bytes<float>(out) : 0));
    }
  }
}

// For a right operand stored as [K, N]: each of its rows is scaled, and added to each row of sums.
template <class T, int Rows>
void scale_block(const View& accumulator, const View& left, const View& right, bool accumulates) {
  alignas(kVectorBytes) float factors[Rows][kScaledRows];
  for (int r = 0; r < Rows; ++r) {
    for_each_vector<kLanes>(left.cols, [&](int64_t k, int64_t count) {
      store_bytes(&factors[r][k], load_lanes<T>(left.at(r, k), count));
    });
  }
  const int64_t depth = left.cols, line_bytes = right.line_bytes();
  for_each_vector<kLanes>(right.cols, [&](int64_t col, int64_t count) PYPTO_LAMBDA {
    Floats sums[Rows] = {};
    const char* line = right.at(0, col);
    for (int64_t k = 0; k < depth; ++k, line += line_bytes) {
      __builtin_prefetch(line + kScaledRows * line_bytes);
      const Floats values = load_lanes<T>(line, count);
      PYPTO_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r] += factors[r][k] * values;
    }
    PYPTO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      char* out = accumulator.at(r, col);
      store_bytes(out, accumulates ? load_bytes<Floats>(out) + sums[r] : sums[r]);
    }
  });
}

template <class T>
void multiply_in_blocks(const View& accumulator, const View& left, const View& right,
                        bool accumulates) {
  using Block = void (*)(const View&, const View&, const View&, bool);
  constexpr Block kDots[] = {dot_block<T, 1>, dot_block<T, 2>, dot_block<T, 3>, dot_block<T, 4>};
  constexpr Block kScales[] = {scale_block<T, 1>, scale_block<T, 2>, scale_block<T, 3>,
                               scale_block<T, 4>};
  // The right operand is read once, a few of its lines at a time.
  const int64_t step = right.by_columns ? kColumns : kScaledRows;
  for (int64_t line = 0; line < right.lines(); line += step) {
    const int64_t lines = std::min(step, right.lines() - line);
    for (int64_t row = 0; row < left.rows; row += kMaxRows) {
      const int64_t rows = std::min<int64_t>(kMaxRows, left.rows - row);
      if (right.by_columns) {
        kDots[rows - 1](accumulator.part(row, line, rows, lines),
                        left.part(row, 0, rows, left.cols),
                        right.part(0, line, right.rows, lines).transposed(), accumulates);
      } else {
        kScales[rows - 1](accumulator.part(row, 0, rows, right.cols),
                          left.part(row, line, rows, lines), right.part(line, 0, lines, right.cols),
                          accumulates || line > 0);
      }
    }
  }
}

}  // namespace

void multiply_few_rows(const View& accumulator, const View& left, const View& right,
                       bool accumulates) {
  with_float_type(left.dtype, [&](auto type) {
    multiply_in_blocks<decltype(type)>(accumulator, left, right, accumulates);
  });
}

}  // namespace pypto
