// The inner loops of GEMV: dot products for a weight stored as [N, K], and scaled rows for one
// stored as [K, N].
#pragma once

#include "host/gemm/simd/microkernel.h"

namespace pypto {

constexpr int kColumns = 4;
// A right operand stored as [K, N] is cut into blocks, and each block into bands of kBandLines
// lines. Memory is fastest when it is read in that many streams.
constexpr int64_t kScaledRows = 128, kScaledColumns = 256, kBandLines = 8;
// How many terms one lane of a dot product adds up in a chain. Longer chains would round worse than
// PyTorch does. Shorter ones slow down the streaming of a weight, which matters only for few rows.
constexpr int64_t kChainForFewRows = 512, kChainForFewColumns = 128;
constexpr int kMaxRows = kVectorBytes == 64 ? 4 : 2;

// How a dot product takes in elements of type T, `kStep` at a time.
template <class T>
struct Dot : FloatWords {
  static constexpr int kStep = kLanes;
  static PYPTO_INLINE Words load(const char* from, int64_t count) {
    return Words(load_lanes<T>(from, count));
  }
};

#if defined(__AVX512BF16__)
template <>
struct Dot<Bf16> : Bf16Pairs {
  static constexpr int kStep = 2 * kLanes;
  static PYPTO_INLINE Words load(const char* from, int64_t count) {
    return load_bytes<Words>(from, 2 * count);
  }
};
#endif

#if defined(__AVX512VNNI__)
template <>
struct Dot<std::int8_t> : Int8Quads {
  static constexpr int kStep = 4 * kLanes;
  static PYPTO_INLINE Sum step(Sum sum, Words row, Words column) {
    return Int8Quads::step(sum, column ^ kPlus128, row);
  }
  static PYPTO_INLINE Words load(const char* from, int64_t count) {
    return load_bytes<Words>(from, count);
  }
};
#elif defined(__AVX2__)
// Elements are widened to 16 bits, since the instruction that multiplies bytes saturates.
template <>
struct Dot<std::int8_t> {
  using Sum = Words;
  static constexpr int kStep = 2 * kLanes;
  static PYPTO_INLINE Sum step(Sum sum, Words row, Words column) {
    Words pairs;
    asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(row), "v"(column));
    return sum + pairs;
  }
  static PYPTO_INLINE Words load(const char* from, int64_t count) {
    Words widened;
    asm("vpmovsxbw %1, %0" : "=v"(widened) : "vm"(load_bytes<HalfWords>(from, count)));
    return widened;
  }
};
#else
template <>
struct Dot<std::int8_t> : IntWords {
  static constexpr int kStep = kLanes;
  static PYPTO_INLINE Words load(const char* from, int64_t count) {
    return __builtin_convertvector(load_bytes<Vector<std::int8_t, kLanes> >(from, count), Words);
  }
};
#endif

// The sum of each vector's lanes.
template <class Sum>
PYPTO_INLINE auto sum_lanes(const Sum (&vectors)[kColumns]) {
  const auto merge = [](Sum a, Sum b) PYPTO_LAMBDA {
    Words low, high;
    zip(Words(a), Words(b), low, high);
    return Sum(low) + Sum(high);
  };
  const Sum merged = merge(merge(vectors[0], vectors[2]), merge(vectors[1], vectors[3]));
  Vector<std::decay_t<decltype(merged[0])>, 4 * kColumns> sums = {};
  PYPTO_UNROLL
  for (int i = 0; i < kLanes; i += kColumns)
    sums += decltype(sums){merged[i], merged[i + 1], merged[i + 2], merged[i + 3]};
  return sums;
}

// How many columns are read at once. They are far apart, since memory is fastest when it is read in
// several long streams.
template <int Rows>
constexpr int kStreams = Rows * 2 * kColumns <= kVectorBytes / 4 ? 2 * kColumns : kColumns;

// For a right operand stored as [N, K]: the dot products of some rows with every column.
template <class T, int Rows>
void dot_rows(const View& accumulator, const View& left, const View& columns, bool accumulates) {
  constexpr int kCount = kStreams<Rows>;
  // The compensation for the 128 of Int8Quads is what a column of zeros would give.
  constexpr bool kCompensates = kHasInt8Dots && std::is_same_v<T, std::int8_t>;
  const int64_t spread = (columns.cols + kCount - 1) / kCount, last = columns.cols - 1;
  const int64_t row_bytes = left.line_stride * sizeof(T), depth = left.cols;
  const int64_t column_bytes = columns.line_stride * sizeof(T);
  for (int64_t col = 0; col < spread; ++col) {
    const char *const a = left.data, *b[kCount];
    PYPTO_UNROLL
    for (int c = 0; c < kCount; ++c)
      b[c] = columns.data + std::min(col + c * spread, last) * column_bytes;

    typename Dot<T>::Sum sums[kCount / kColumns][Rows][kColumns] = {}, compensation[Rows] = {};
    for_each_vector<Dot<T>::kStep>(depth, [&](int64_t k, int64_t length) PYPTO_LAMBDA {
      Words rows[Rows];
      PYPTO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        rows[r] = Dot<T>::load(a + r * row_bytes + k * sizeof(T), length);
        if (kCompensates) compensation[r] = Dot<T>::step(compensation[r], rows[r], Words{});
      }
      PYPTO_UNROLL
      for (int c = 0; c < kCount; ++c) {
        __builtin_prefetch(b[c] + k * sizeof(T) + 256);
        const Words column = Dot<T>::load(b[c] + k * sizeof(T), length);
        PYPTO_UNROLL
        for (int r = 0; r < Rows; ++r) {
          auto& sum = sums[c / kColumns][r][c % kColumns];
          sum = Dot<T>::step(sum, rows[r], column);
        }
      }
    });

    PYPTO_UNROLL
    for (int i = 0; i < kCount / kColumns * Rows; ++i) {
      const int group = i / Rows, r = i % Rows;
      PYPTO_UNROLL
      for (int c = 0; kCompensates && c < kColumns; ++c) sums[group][r][c] -= compensation[r];
      const auto totals = sum_lanes(sums[group][r]);
      PYPTO_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t position = col + (group * kColumns + c) * spread;
        if (position > last) break;
        char* const out =
            accumulator.by_columns ? accumulator.at(position, r) : accumulator.at(r, position);
        using Total = std::decay_t<decltype(totals[0])>;
        store_bytes(out, accumulates ? load_bytes<Total>(out) + totals[c] : totals[c]);
      }
    }
  }
}

// With a single column, the other columns' accumulators are free. This uses them in turn along K,
// which rounds less.
template <class T>
void multiply_by_column(const View& accumulator, const View& left, const View& column,
                        bool accumulates) {
  for (int64_t row = 0; row < left.rows; ++row) {
    const char* const a = left.at(row, 0);
    Floats sums[kColumns] = {};
    for_each_vector<Dot<T>::kStep>(left.cols, [&](int64_t k, int64_t length) PYPTO_LAMBDA {
      const Floats sum = Dot<T>::step(sums[0], Dot<T>::load(a + k * sizeof(T), length),
                                      Dot<T>::load(column.data + k * sizeof(T), length));
      PYPTO_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[c] = c + 1 < kColumns ? sums[c + 1] : sum;
    });
    const auto parts = sum_lanes(sums);
    const float total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    char* const out = accumulator.at(row, 0);
    store_bytes(out, accumulates ? load_bytes<float>(out) + total : total);
  }
}

template <class T>
void multiply_by_dots(const View& accumulator, const View& left, const View& right,
                      bool accumulates) {
  constexpr decltype(&dot_rows<T, 1>) kByRows[] = {
      dot_rows<T, 1>, dot_rows<T, 2>, dot_rows<T, std::min(3, kMaxRows)>, dot_rows<T, kMaxRows>};
  // With several groups of rows, columns go in narrow bands, so that later groups find them cached.
  const int64_t band = left.rows <= kMaxRows ? right.cols : kFractal;
  for (int64_t col = 0; col < right.cols; col += band) {
    const int64_t cols = std::min(band, right.cols - col);
    for (int64_t row = 0; row < left.rows; row += kMaxRows) {
      const int64_t rows = std::min<int64_t>(kMaxRows, left.rows - row);
      kByRows[rows - 1](accumulator.part(row, col, rows, cols), left.part(row, 0, rows, left.cols),
                        right.part(0, col, right.rows, cols), accumulates);
    }
  }
}

// Lines of a right operand that is stored as [K, N], and their factors for each row of sums.
struct Band {
  const char* first;
  int64_t line_bytes, depth;
  const float* factors;  // kScaledRows apart
};

// Adds Vectors vectors of `count` columns each to `sums`, whose rows are kScaledColumns apart.
template <class T, int Rows, int Vectors>
PYPTO_INLINE void scale_columns(float* sums, Band band, int64_t col, int64_t count) {
  constexpr int64_t kBytes = kLanes * sizeof(T);
  const char* line = band.first + col * sizeof(T);
  Floats parts[Rows][Vectors] = {};
  for (int64_t k = 0; k < band.depth; ++k, line += band.line_bytes) {
    PYPTO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (v * kBytes % kCacheLine == 0)
        __builtin_prefetch(line + kBandLines * band.line_bytes + v * kBytes);
      const Floats values = load_lanes<T>(line + v * kBytes, count);
      PYPTO_UNROLL
      for (int r = 0; r < Rows; ++r) parts[r][v] += band.factors[r * kScaledRows + k] * values;
    }
  }
  PYPTO_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    float* const sum = sums + i / Vectors * kScaledColumns + col + i % Vectors * kLanes;
    store_bytes(sum, load_bytes<Floats>(sum) + parts[i / Vectors][i % Vectors]);
  }
}

// Each line of `right` is scaled, and added to each row of sums. They build up in three stages,
// which keeps rounding errors small: a band, this block, and the accumulator.
template <class T, int Rows>
void scale_block(const View& accumulator, const View& left, const View& right, bool accumulates) {
  alignas(kVectorBytes) float factors[Rows][kScaledRows], sums[Rows][kScaledColumns];
  const int64_t cols = right.cols, line_bytes = right.line_bytes();
  for (int r = 0; r < Rows; ++r) {
    for_each_vector<kLanes>(left.cols, [&](int64_t k, int64_t count) {
      store_bytes(&factors[r][k],
                  load_lanes<T>(left.data + (r * left.line_stride + k) * sizeof(T), count));
    });
    std::fill_n(sums[r], round_up(cols, kLanes), 0.0f);
  }
  // This many vectors give enough independent sums to cover a multiply's latency.
  constexpr int kWide = kVectorBytes == 64 ? 4 : Rows == 1 ? 8 : Rows == 2 ? 4 : 2;
  for (int64_t k = 0; k < right.rows; k += kBandLines) {
    const Band band{right.data + k * line_bytes, line_bytes, std::min(kBandLines, right.rows - k),
                    &factors[0][k]};
    int64_t col = 0;
    for (; col + kWide * kLanes <= cols; col += kWide * kLanes)
      scale_columns<T, Rows, kWide>(sums[0], band, col, kLanes);
    for (; col < cols; col += kLanes)
      scale_columns<T, Rows, 1>(sums[0], band, col, std::min<int64_t>(kLanes, cols - col));
  }
  for (int r = 0; r < Rows; ++r) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      char* const out = accumulator.at(r, col);
      const Floats sum = load_bytes<Floats>(&sums[r][col]);
      store_bytes(out, accumulates ? load_bytes<Floats>(out) + sum : sum);
    }
  }
}

template <class T>
void multiply_by_scaling(const View& accumulator, const View& left, const View& right,
                         bool accumulates) {
  constexpr decltype(&scale_block<T, 1>) kBlocks[] = {scale_block<T, 1>, scale_block<T, 2>,
                                                      scale_block<T, 3>, scale_block<T, 4>};
  constexpr int64_t kAtOnce = std::size(kBlocks);
  for (int64_t col = 0; col < right.cols; col += kScaledColumns) {
    const int64_t cols = std::min(kScaledColumns, right.cols - col);
    for (int64_t k = 0; k < right.rows; k += kScaledRows) {
      const int64_t depth = std::min(kScaledRows, right.rows - k);
      // Further rows find this block of `right` still in the cache.
      for (int64_t row = 0; row < left.rows; row += kAtOnce) {
        const int64_t rows = std::min(kAtOnce, left.rows - row);
        kBlocks[rows - 1](accumulator.part(row, col, rows, cols), left.part(row, k, rows, depth),
                          right.part(k, col, depth, cols), accumulates || k > 0);
      }
    }
  }
}

template <class T>
void float_gemv(const View& accumulator, const View& left, const View& right, bool accumulates) {
  if (!right.by_columns) return multiply_by_scaling<T>(accumulator, left, right, accumulates);
  const auto multiply = right.cols == 1 ? multiply_by_column<T> : multiply_by_dots<T>;
  const int64_t pass =
      (accumulator.by_columns ? kChainForFewColumns : kChainForFewRows) * Dot<T>::kStep;
  for (int64_t k = 0; k < left.cols; k += pass) {
    const int64_t depth = std::min(pass, left.cols - k);
    multiply(accumulator, left.part(0, k, left.rows, depth), right.part(k, 0, depth, right.cols),
             accumulates || k > 0);
  }
}

}  // namespace pypto
