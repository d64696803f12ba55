#include "host/dot.h"

#include "host/elements.h"

namespace pypto {
namespace {

constexpr int kColumns = 4;
constexpr int kMaxRows = kVectorBytes == 64 ? 4 : 2;

PYPTO_INLINE float sum_lanes(Floats value) {
  auto quarter = load_bytes<Vector<float, 16>>(&value);
  for (int i = 4; i < kLanes; i += 4)
    quarter += load_bytes<Vector<float, 16>>(reinterpret_cast<float*>(&value) + i);
  return (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
}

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

}  // namespace

void multiply_by_dots(const View& accumulator, const View& left, const View& columns,
                      bool accumulates) {
  with_float_type(left.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr decltype(&dot_block<T, 1>) kBlocks[] = {dot_block<T, 1>, dot_block<T, 2>,
                                                      dot_block<T, 3>, dot_block<T, 4>};
    for (int64_t col = 0; col < columns.rows; col += kColumns) {
      const int64_t cols = std::min<int64_t>(kColumns, columns.rows - col);
      for (int64_t row = 0; row < left.rows; row += kMaxRows) {
        const int64_t rows = std::min<int64_t>(kMaxRows, left.rows - row);
        kBlocks[rows - 1](accumulator.part(row, col, rows, cols),
                          left.part(row, 0, rows, left.cols), columns.part(col, 0, cols, left.cols),
                          accumulates);
      }
    }
  });
}

}  // namespace pypto
