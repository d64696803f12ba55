// Cache lines that a product will need soon. The microkernel asks for a few as it goes, so that
// they arrive while it multiplies.
#pragma once

#include <utility>
#include <vector>

#include "host/simd.h"
#include "host/view.h"

namespace pypto {

// The part of an operand that the pass after the one at `k` reads. After the last, the next product
// is likely to take the lines that follow this one's.
inline View next_pass(const View& operand, int64_t k, int64_t step) {
  const int64_t rows = operand.rows, cols = operand.cols;
  if (k + step < cols) return operand.part(0, k + step, rows, std::min(step, cols - k - step));
  return operand.by_columns ? operand.part(0, cols, rows, std::min(step, cols))
                            : operand.part(rows, 0, rows, std::min(step, cols));
}

inline View as_cache_lines(const char* first, int64_t bytes) {
  return {const_cast<char*>(first), DataType::UINT8, bytes / kCacheLine, kCacheLine, kCacheLine};
}

class Lookahead {
 public:
  void clear() { size_ = taken_ = 0; }
  int64_t size() const { return size_; }

  // The view need not be valid memory. One in panels is on chip, and so in the cache already.
  void add(const View& view) {
    if (!view.is_unbroken()) return;
    const int64_t across = (view.length() * size_of(view.dtype) + kCacheLine - 1) / kCacheLine;
    const int64_t lines = view.lines(), stride = view.line_bytes();
    if (across >= kAtOnce) {
      for (int64_t line = 0; line < lines; ++line)
        add_run(view.data + line * stride, kCacheLine, across);
    } else {
      for (int64_t i = 0; i < across; ++i) add_run(view.data + i * kCacheLine, stride, lines);
    }
  }

  // While a band of `rows` is multiplied: the band after it, or else the first of `next_rows`.
  void add_next_band(const View& rows, int64_t row, int64_t band, const View& next_rows) {
    const int64_t left = rows.rows - row - band;
    add(left > 0 ? rows.part(row + band, 0, std::min(band, left), rows.cols)
                 : next_rows.part(0, 0, std::min(band, next_rows.rows), next_rows.cols));
  }

  // The lines of `view` that are to all of them as `begin` to `end` is to `total`.
  void add_share(const View& view, int64_t begin, int64_t end, int64_t total) {
    const int64_t first = view.lines() * begin / total, count = view.lines() * end / total - first;
    add(view.by_columns ? view.part(0, first, view.rows, count)
                        : view.part(first, 0, count, view.cols));
  }

  // The next `count` addresses. Past the end they are stale, and asking for them does no harm.
  const char* const* take(int64_t count) {
    if (taken_ >= size_) return idle(count);
    room_for(count);
    return addresses_.data() + std::exchange(taken_, taken_ + count);
  }

 private:
  using Addresses = Vector<int64_t>;
  static constexpr int kAtOnce = kVectorBytes / 8;

  PYPTO_INLINE void add_run(const char* first, int64_t step, int64_t count) {
    const char** const to = room_for(count + kAtOnce);
    Addresses next;
    PYPTO_UNROLL
    for (int i = 0; i < kAtOnce; ++i) next[i] = i;
    next = next * step + reinterpret_cast<std::intptr_t>(first);
    for (int64_t i = 0; i < count; i += kAtOnce, next += kAtOnce * step) store_bytes(to + i, next);
    size_ += count;
  }

  const char** room_for(int64_t count) {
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
