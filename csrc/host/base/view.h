// A matrix somewhere in memory, in any of the language's layouts.
#pragma once

#include <algorithm>
#include <new>

#include "host/base/types.h"

namespace pypto {

// A fractal has 16 lines, each of 32 bytes, or in an accumulator of 16 elements.
constexpr int64_t kFractal = 16;
constexpr int64_t kBlockBytes = 32;

// The address range from a view's first byte to its last, gaps included.
struct Hull {
  const char *begin, *end;
  bool overlaps(Hull other) const { return begin < other.end && other.begin < end; }
};

// A matrix is made of *lines*: its rows, or its columns if `by_columns`. In the *linear* layouts,
// ND and DN, a line is contiguous. In NZ and ZN it is cut into pieces one fractal wide, and each
// *panel* holds the same piece of every line. Strides count elements.
struct View {
  static constexpr int kLinear = 62;

  char* data;
  DataType dtype;
  int64_t rows, cols;
  int64_t line_stride;
  bool by_columns;
  int64_t panel_log2, panel_stride;
  int64_t skip;  // how far into its panel the first element lies

  PYPTO_INLINE View(char* data = nullptr, DataType dtype = {}, int64_t rows = 0, int64_t cols = 0,
                    int64_t line_stride = 0, bool by_columns = false, int64_t panel_log2 = kLinear,
                    int64_t panel_stride = 0, int64_t skip = 0)
      : data(data),
        dtype(dtype),
        rows(rows),
        cols(cols),
        line_stride(line_stride),
        by_columns(by_columns),
        panel_log2(panel_log2),
        panel_stride(panel_stride),
        skip(skip) {}

  // Copies field by field. A block copy would load vectors from fields that were just stored, which
  // defeats store forwarding.
  PYPTO_INLINE View(const View& x)
      : View(x.data, x.dtype, x.rows, x.cols, x.line_stride, x.by_columns, x.panel_log2,
             x.panel_stride, x.skip) {}
  PYPTO_INLINE View& operator=(const View& other) { return *new (this) View(other); }

  static View paneled(char* data, DataType dtype, int64_t rows, int64_t cols, int64_t width,
                      int64_t pitch) {
    return {data, dtype, rows, cols, width, false, __builtin_ctzll(width), pitch * width};
  }

  int64_t lines() const { return by_columns ? cols : rows; }
  int64_t length() const { return by_columns ? rows : cols; }
  int64_t line_bytes() const { return line_stride * size_of(dtype); }
  int64_t panel_width() const { return int64_t{1} << panel_log2; }
  bool is_linear() const { return panel_log2 == kLinear; }
  bool is_row_major() const { return is_linear() && !by_columns; }
  bool empty() const { return rows == 0 || cols == 0; }

  PYPTO_INLINE char* at(int64_t line, int64_t position) const {
    position += skip;
    const int64_t panel = position >> panel_log2, within = position & (panel_width() - 1);
    return data + (panel * panel_stride + line * line_stride + within) * size_of(dtype);
  }

  // How many elements of a line are contiguous from `position` on.
  PYPTO_INLINE int64_t run(int64_t position) const {
    return std::min(length() - position, panel_width() - ((position + skip) & (panel_width() - 1)));
  }

  PYPTO_INLINE char* begin() const { return at(0, 0); }
  PYPTO_INLINE char* end() const {
    return empty() ? begin() : at(lines() - 1, length() - 1) + size_of(dtype);
  }

  PYPTO_INLINE Hull hull() const { return {begin(), end()}; }

  PYPTO_INLINE View part(int64_t row, int64_t col, int64_t row_count, int64_t col_count) const {
    const int64_t position = by_columns ? row : col;
    View result = *this;
    result.skip = is_linear() ? 0 : (position + skip) & (panel_width() - 1);
    result.data = at(by_columns ? col : row, position) - result.skip * size_of(dtype);
    result.rows = row_count;
    result.cols = col_count;
    return result;
  }

  PYPTO_INLINE View transposed() const {
    View result = *this;
    std::swap(result.rows, result.cols);
    result.by_columns = !by_columns;
    return result;
  }

  // Whether each element that both have is at the same address.
  bool is_placed_like(const View& other) const {
    return data == other.data && dtype == other.dtype && line_stride == other.line_stride &&
           by_columns == other.by_columns && panel_log2 == other.panel_log2 &&
           panel_stride == other.panel_stride && skip == other.skip;
  }

  // Whether all of the other view's bytes are among this one's. It may say no when the answer is
  // yes.
  bool contains(const View& other) const;

  bool operator==(const View& other) const {
    return is_placed_like(other) && rows == other.rows && cols == other.cols;
  }
};

// Copies between views of one extent and any layouts, converting the dtype if it differs.
void copy(const View& to, const View& from, RoundMode mode = RoundMode::CAST_RINT);

}  // namespace pypto
