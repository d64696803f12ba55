// Moves the sums of an AMX GEMM from the tile registers to their destination.
#pragma once

#include "host/base/shuffle.h"
#include "host/gemm/amx/microkernel.h"

namespace pypto::amx {

// A matrix of sums, in which each 16 lanes of a row are contiguous. Rows from `split` on lie `gap`
// bytes further, so that one matrix can span both vector cores' UBs.
struct SumsView {
  char* data;
  int64_t row_bytes, square_bytes, split, gap;
  bool is_bf16;

  SumsView(const View& top = {}, const View& bottom = {})
      : data(top.data),
        row_bytes(top.line_bytes()),
        square_bytes(top.at(0, kSquareLines) - top.at(0, 0)),
        split(top.rows),
        gap(bottom.empty() ? 0 : bottom.data - top.at(top.rows, 0)),
        is_bf16(top.dtype == DataType::BF16) {}

  PYPTO_INLINE char* at(int64_t row, int64_t col) const {
    return data + row * row_bytes + col / kSquareLines * square_bytes + (row < split ? 0 : gap);
  }
  bool is_in_one_half(int64_t row, int64_t rows) const {
    return row >= split || row + rows <= split;
  }
};

// For each 32 x 32 block, writes out = sums + earlier, transposed if `transposes`.
class Drain {
 public:
  Drain(SumsView out, SumsView earlier, bool transposes, bool is_integer)
      : out_(out), earlier_(earlier), transposes_(transposes), is_integer_(is_integer) {}

  // A block that needs more than a plain store is staged, and finished while the unit multiplies
  // the next one.
  PYPTO_INLINE void take(int64_t row, int64_t lane, int64_t rows, int64_t lanes) {
    finish();
    if (!transposes_ && !earlier_.data && !out_.is_bf16 && rows == kStripRows &&
        lanes == kStripRows && out_.is_in_one_half(row, rows)) {
      return store(out_.at(row, lane), out_.row_bytes, out_.square_bytes, rows, lanes);
    }
    store(staged_, 2 * kLineBytes, kLineBytes, rows, lanes);
    row_ = row, lane_ = lane, rows_ = rows, lanes_ = lanes;
  }

  void finish() {
    for (int64_t row = 0; row < rows_; row += kSquareLines) {
      for (int64_t lane = 0; lane < lanes_; lane += kSquareLines) finish_square(row, lane);
    }
    rows_ = 0;
  }

 private:
  static PYPTO_INLINE void store(char* to, int64_t stride, int64_t across, int64_t rows,
                                 int64_t lanes) {
    store_square<0>(to, stride);
    if (lanes > kSquareLines) store_square<1>(to + across, stride);
    if (rows <= kSquareLines) return;
    store_square<2>(to + kSquareLines * stride, stride);
    if (lanes > kSquareLines) store_square<3>(to + kSquareLines * stride + across, stride);
  }

  PYPTO_INLINE void finish_square(int64_t row, int64_t lane) {
    char* const staged = staged_ + row * 2 * kLineBytes + 4 * lane;
    int64_t rows = std::min(kSquareLines, rows_ - row),
            lanes = std::min(kSquareLines, lanes_ - lane);
    row += row_, lane += lane_;
    if (earlier_.data) {
      const char* from = earlier_.at(row, lane);
      const int64_t stride = earlier_.row_bytes;
      const __mmask16 mask = (1 << lanes) - 1;
      const bool is_integer = is_integer_;
      for (int64_t i = 0; i < rows; ++i, from += stride) {
        char* const at = staged + i * 2 * kLineBytes;
        const Words a = load_bytes<Words>(at), b = Words(_mm512_maskz_loadu_epi32(mask, from));
        store_bytes(at, is_integer ? a + b : Words(Floats(a) + Floats(b)));
      }
    }
    Square square;
    PYPTO_UNROLL
    for (int i = 0; i < kSquareLines; ++i)
      square.lines[i] = load_bytes<Words>(staged + i * 2 * kLineBytes);
    if (transposes_) {
      square = square.transposed();
      std::swap(row, lane);
      std::swap(rows, lanes);
    }
    const SumsView out = out_;
    if (rows == kSquareLines && lanes == kSquareLines && out.is_in_one_half(row, rows)) {
      char* const to = out.at(row, lane);
      if (!out.is_bf16) return square.store(to, out.row_bytes);
      PYPTO_UNROLL
      for (int i = 0; i < kSquareLines; ++i)
        store_lanes<Bf16>(to + i * out.row_bytes, Floats(square.lines[i]));
      return;
    }
    square.store(staged, 2 * kLineBytes);
    for (int64_t i = 0; i < rows; ++i) {
      const Floats sums = load_bytes<Floats>(staged + i * 2 * kLineBytes);
      char* const to = out.at(row + i, lane);
      out.is_bf16 ? store_lanes<Bf16>(to, sums, lanes) : store_lanes<float>(to, sums, lanes);
    }
  }

  const SumsView out_, earlier_;
  const bool transposes_, is_integer_;
  int64_t row_ = 0, lane_ = 0, rows_ = 0, lanes_ = 0;
  alignas(kLineBytes) char staged_[4 * kSquareBytes];
};

}  // namespace pypto::amx
