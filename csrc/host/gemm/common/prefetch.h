// A queue of the cache lines that a GEMM will need soon. The microkernel prefetches a few at each
// step, so that they arrive while it multiplies.
#pragma once

#include <utility>
#include <vector>

#include "host/base/simd.h"
#include "host/base/view.h"

namespace pypto {

// The part of an operand that is read by the pass after the one at `k`. After the last pass, this
// guesses that the next GEMM will read the lines that follow this operand.
inline View next_pass(const View& operand, int64_t k, int64_t step) {
  const int64_t rows = operand.rows, cols = operand.cols;
  if (k + step < cols) return operand.part(0, k + step, rows, std::min(step, cols - k - step));
  return operand.by_columns ? operand.part(0, cols, rows, std::min(step, cols))
                            : operand.part(rows, 0, rows, std::min(step, cols));
}

inline View as_cache_lines(const char* first, int64_t bytes) {
  return {const_cast<char*>(first), DataType::UINT8, bytes / kCacheLine, kCacheLine, kCacheLine};
}

class PrefetchQueue {
 public:
  void clear() { size_ = taken_ = 0; }
  int64_t size() const { return size_; }

  // The view need not be valid memory. A view in fractals is on chip, and so in the cache already.
  void add(const View& view) {
    if (!view.is_linear()) return;
    const int64_t across = (view.length() * size_of(view.dtype) + kCacheLine - 1) / kCacheLine;
    const int64_t lines = view.lines(), stride = view.line_bytes();
    if (across >= kAtOnce) {
      for (int64_t line = 0; line < lines; ++line)
        add_run(view.data + line * stride, kCacheLine, across);
    } else {
      for (int64_t i = 0; i < across; ++i) add_run(view.data + i * kCacheLine, stride, lines);
    }
  }

  // Adds the band of `rows` after the one at `row`, or after the last band, the first of
  // `next_rows`.
  void add_next_band(const View& rows, int64_t row, int64_t band, const View& next_rows) {
    const int64_t left = rows.rows - row - band;
    add(left > 0 ? rows.part(row + band, 0, std::min(band, left), rows.cols)
                 : next_rows.part(0, 0, std::min(band, next_rows.rows), next_rows.cols));
  }

  // Adds a share of the lines of `view`: those from the fraction begin / total to end / total.
  void add_share(const View& view, int64_t begin, int64_t end, int64_t total) {
    const int64_t first = view.lines() * begin / total, count = view.lines() * end / total - first;
    add(view.by_columns ? view.part(0, first, view.rows, count)
                        : view.part(first, 0, count, view.cols));
  }

  // Takes the next `count` addresses. Those past the end are stale, but harmless to prefetch.
  const char* const* take(int64_t count) {
    if (taken_ >= size_) return idle(count);
    reserve(count);
    return addresses_.data() + std::exchange(taken_, taken_ + count);
  }

 private:
  using Addresses = Vector<int64_t>;
  static constexpr int kAtOnce = kVectorBytes / 8;

  PYPTO_INLINE void add_run(const char* first, int64_t step, int64_t count) {
    const char** const to = reserve(count + kAtOnce);
    Addresses next;
    PYPTO_UNROLL
    for (int i = 0; i < kAtOnce; ++i) next[i] = i;
    next = next * step + reinterpret_cast<std::intptr_t>(first);
    for (int64_t i = 0; i < count; i += kAtOnce, next += kAtOnce * step) store_bytes(to + i, next);
    size_ += count;
  }

  const char** reserve(int64_t count) {
    if (int64_t(addresses_.size()) < size_ + count) addresses_.resize(size_ + count, here());
    return addresses_.data() + size_;
  }

  const char* const* idle(int64_t count) {
    if (int64_t(idle_.size()) < count) idle_.resize(count, here());
    return idle_.data();
  }

  const char* here() const { return reinterpret_cast<const char*>(this); }

  std::vector<const char*> addresses_, idle_;
  int64_t size_ = 0, taken_ = 0;
};

}  // namespace pypto
