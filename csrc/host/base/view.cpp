#include "host/base/view.h"

#include "host/base/convert.h"
#include "host/base/shuffle.h"
#include "host/base/step.h"

namespace pypto {
namespace {

// A strip of this many lines of a matrix in fractals stays in the L1 cache.
constexpr int64_t kStripLines = 32;

void copy_lines(const View& to, const View& from, const Converter& convert) {
  const int64_t strip = to.is_linear() == from.is_linear() ? to.lines() : kStripLines;
  for (int64_t line = 0; line < to.lines(); line += strip) {
    const int64_t lines = std::min(strip, to.lines() - line);
    for (int64_t position = 0, run = 0; position < to.length(); position += run) {
      run = std::min(to.run(position), from.run(position));
      const int64_t joined = to.line_stride == run && from.line_stride == run ? lines : 1;
      convert({to.at(line, position), to.line_bytes(), from.at(line, position), from.line_bytes(),
               lines / joined, run * joined});
    }
  }
}

// Transposes `lines` x `length` elements, at most kLanes each way, out of a whole square.
void transpose_staged(char* to, int64_t stride, char* staged, int64_t lines, int64_t length,
                      int64_t size) {
  const int64_t staged_stride = kLanes * size;
  if (size == 2) {
    Words wide[kLanes];
    for (int i = 0; i < kLanes; ++i)
      wide[i] = extend(load_bytes<HalfWords>(staged + i * staged_stride));
    Square square = Square::load_transposed(reinterpret_cast<char*>(wide), sizeof(Words));
    for (int64_t i = 0; i < length; ++i) {
      store_bytes(to + i * stride, shorten(square.lines[i]), lines * 2);
    }
  } else if (size == 4) {
    Square square = Square::load_transposed(staged, staged_stride);
    if (lines == kLanes && length == kLanes) return square.store(to, stride);
    for (int64_t i = 0; i < length; ++i) store_bytes(to + i * stride, square.lines[i], lines * 4);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t j = 0; j < lines; ++j) {
        std::memcpy(to + i * stride + j * size, staged + j * staged_stride + i * size, size);
      }
    }
  }
}

// Transposes 2 * kLanes lines of kLanes 16-bit elements, as a square of pairs.
void transpose_halves(char* to, int64_t to_stride, const char* from, int64_t from_stride) {
  Words pairs[kLanes];
  PYPTO_UNROLL
  for (int i = 0; i < kLanes; ++i, from += 2 * from_stride) {
    pairs[i] = extend(load_bytes<HalfWords>(from)) |
               extend(load_bytes<HalfWords>(from + from_stride)) << 16;
  }
  Square::load_transposed(reinterpret_cast<char*>(pairs), sizeof(Words)).store(to, to_stride);
}

PYPTO_INLINE void prefetch_square(const char* corner, const View& view) {
  const int64_t stride = view.line_bytes();
  PYPTO_UNROLL
  for (int i = 0; i < kLanes; ++i) __builtin_prefetch(corner + i * stride);
}

// A cache line holds this many 32-bit elements. Vectors narrower than that transpose several
// squares at once, so that they write whole cache lines.
constexpr int64_t kStackedLines = kCacheLine / 4;

// Transposes kStackedLines lines, as far as they have whole squares. Returns how far that is.
int64_t transpose_stacked(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                          int64_t length) {
  int64_t position = 0;
  for (; position + kLanes <= length; position += kLanes) {
    PYPTO_UNROLL
    for (int line = 0; line < kStackedLines; line += kLanes) {
      Square::load_transposed(from + line * from_stride + 4 * position, from_stride)
          .store(to + position * to_stride + 4 * line, to_stride);
    }
  }
  return position;
}

// Line `i` of `from` becomes position `i` of each line of `to`.
void copy_across(const View& to, const View& from, const Converter& convert) {
  const int64_t size = size_of(to.dtype);
  const bool keeps_dtype = to.dtype == from.dtype;
  alignas(kVectorBytes) char staged[kLanes * kLanes * 8] = {};
  for (int64_t line = 0, lines = 0; line < from.lines(); line += lines) {
    const bool takes_pairs = keeps_dtype && size == 2 && to.run(line) >= 2 * kLanes;
    lines = takes_pairs ? 2 * kLanes : std::min<int64_t>(kLanes, to.run(line));
    int64_t position = 0;
    if (kLanes < kStackedLines && keeps_dtype && size == 4 && from.is_linear() &&
        to.run(line) >= kStackedLines) {
      lines = kStackedLines;
      position = transpose_stacked(to.at(0, line), to.line_bytes(), from.at(line, 0),
                                   from.line_bytes(), from.length());
    }
    for (int64_t length = 0; position < from.length(); position += length) {
      length = std::min<int64_t>(kLanes, from.run(position));
      const char* source = from.at(line, position);
      char* target = to.at(position, line);
      // The hardware prefetcher follows neither side, since both walk across many lines.
      const int64_t left = from.length() - position;
      prefetch_square(left > kLanes ? target + kLanes * to.line_bytes() : to.at(0, line + lines),
                      to);
      prefetch_square(left > 2 * kLanes ? source + 2 * kLanes * size_of(from.dtype)
                                        : from.at(line + lines, left > kLanes ? 0 : kLanes),
                      from);
      const bool has_whole_lines = keeps_dtype && size == 4 && lines == kLanes;
#if defined(__AVX512F__)
      if (has_whole_lines && left >= kLanes && 2 * length == kLanes &&
          length == from.panel_width()) {
        Square::load_transposed(source, from.line_bytes(), 4 * from.panel_stride)
            .store(target, to.line_bytes());
        length = kLanes;
        continue;
      }
#endif
      if (has_whole_lines && length == kLanes) {
        Square::load_transposed(source, from.line_bytes()).store(target, to.line_bytes());
      } else if (takes_pairs && length == kLanes) {
        transpose_halves(target, to.line_bytes(), source, from.line_bytes());
      } else {
        for (int64_t done = 0; done < lines; done += kLanes) {
          const int64_t count = std::min<int64_t>(kLanes, lines - done);
          convert({staged, kLanes * size, source + done * from.line_bytes(), from.line_bytes(),
                   count, length});
          transpose_staged(target + done * size, to.line_bytes(), staged, count, length, size);
        }
      }
    }
  }
}

}  // namespace

bool View::contains(const View& other) const {
  if (is_placed_like(other)) return other.rows <= rows && other.cols <= cols;
  const Hull outer = hull(), inner = other.hull();
  if (inner.begin < outer.begin || inner.end > outer.end) return false;
  if (outer.end - outer.begin == rows * cols * size_of(dtype)) return true;
  if (!is_linear() || !other.is_linear() || line_bytes() != other.line_bytes()) return false;
  const int64_t indent = (inner.begin - outer.begin) % line_bytes();
  return indent + other.length() * size_of(other.dtype) <= length() * size_of(dtype);
}

void copy(const View& to, const View& from, RoundMode mode) {
  const auto work = [mode](const View& target, const View& source) {
    const Converter convert(target.dtype, source.dtype, mode);
    (target.by_columns == source.by_columns ? copy_lines : copy_across)(target, source, convert);
  };
  if (!to.empty()) run_step(work, to, from);
}

}  // namespace pypto
