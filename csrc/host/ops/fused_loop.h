// Support for fused loops: generated loops that keep each vector in registers through a whole run
// of elementwise ops. targets/host/loops.py writes them.
#pragma once

#include "host/elementwise/lane_reduce.h"

namespace pypto {

constexpr int kMostLoopOperands = 32;

struct Lines {
  char* data;
  int64_t stride;

  PYPTO_INLINE char* operator[](int64_t row) const { return data + row * stride; }
};

struct LoopOperand {
  enum Shape { kWhole, kPerRow, kPerColumn, kBits };

  TileRef tile;
  Shape shape;
  bool reads, writes;
  bool sets_extent;  // an op works on this tile's valid shape
  Lines from = {};
  Lines to = {};  // null if the store is elided
};

// Fills in `from` and `to`. Returns false, having done nothing, if one loop would not give what the
// ops give one by one: their valid shapes differ, their tiles overlap, or a mask must be stored.
// `is_needed` has a flag for each operand (see chip/elided_stores.h).
bool open_loop(Core& core, LoopOperand* operands, int count, bool* is_needed);

#define PYPTO_OWN_FLAGS(count) \
  [] {                         \
    static bool flags[count];  \
    return flags;              \
  }()

// Returns the rows of global memory for a store that ends the run.
Lines open_store(Core& core, const Tensor& dst, TileRef src, Indices offsets, Indices order);

// Replaces three ops that end the run: a move of `source` into `fractals`, an optional change of
// their valid shape to `shape`, and their insert into `block`. Returns the rows of L1 that the loop
// is to write. The write to `fractals` is elided, under the current site's flag. Returns null
// lines, having done nothing, if the three ops have to run.
Lines open_insert(Core& core, TileRef block, TileRef fractals, TileRef source, Indices shape,
                  Indices offset);

// The arguments of a loop's body.
struct Loop {
  int64_t rows, cols;
  const Lines* lines;
  const float* constants;
};
using LoopBody = void (*)(const Loop&);

// Runs a loop over the valid shape of `shape_source`, as one step of a recording.
void run_loop(TileRef shape_source, std::initializer_list<Lines> lines,
              std::initializer_list<float> constants, LoopBody body);

// An integer element that a loop only reads. It is loaded as the nearest float.
template <class T>
struct IntAsFloat {
  T bits;
};

template <class T>
struct Lanes<IntAsFloat<T>> {
  using Value = Floats;
  using Stored = Vector<T, kLanes * sizeof(T)>;
  static PYPTO_INLINE Floats unpack(Stored bits) {
    if constexpr (sizeof(T) == 1) return __builtin_convertvector(Ints(extend(bits)), Floats);
    return __builtin_convertvector(bits, Floats);
  }
  static PYPTO_INLINE Stored pack(Floats value) { return __builtin_convertvector(value, Stored); }
};

// N vectors of a row, from element `start` on, each with `count` elements.
template <int N>
struct Segment {
  int64_t start, count;
};

// Calls `body` for each segment of a row. `length` is at most Width, the number of columns that the
// tiles declare. A long run of ops has more latency to hide, so it takes more vectors at once.
template <int64_t Width, bool IsLong, class Body>
PYPTO_INLINE void for_each_segment(int64_t length, Body body) {
  constexpr int kMost = IsLong ? 4 : kParts, kStep = Width >= kMost * kLanes ? kMost : 2;
  int64_t start = 0;
  for (; start + kStep * kLanes <= length; start += kStep * kLanes)
    body(Segment<kStep>{start, kLanes});
  if (kStep > 2 && start + 2 * kLanes <= length) {
    body(Segment<2>{start, kLanes});
    start += 2 * kLanes;
  }
  for (; start < length; start += kLanes)
    body(Segment<1>{start, smaller<int64_t>(kLanes, length - start)});
}

template <int N>
PYPTO_INLINE Batch<N> repeated(Floats value, Segment<N>) {
  return make_batch<N>([&](int) PYPTO_LAMBDA { return value; });
}

// These two access single elements, since a masked vector access would stall on the stores to
// neighbouring elements.
template <class T>
PYPTO_INLINE Floats load_repeated(const char* from) {
  using Stored = typename Lanes<T>::Stored;
  return Lanes<T>::unpack(load_bytes<std::decay_t<decltype(Stored{}[0])>>(from) - Stored{});
}

template <class T>
PYPTO_INLINE void store_first(char* to, Floats values) {
  store_bytes(to, Lanes<T>::pack(values)[0]);
}

template <class T, int N>
PYPTO_INLINE Batch<N> load_batch(const char* row, Segment<N> at) {
  return make_batch<N>([&](int i) PYPTO_LAMBDA {
    return load_lanes<T>(row + (at.start + i * kLanes) * sizeof(T), at.count);
  });
}

template <class T, int N>
PYPTO_INLINE void store_batch(char* row, Segment<N> at, Batch<N> values) {
  make_batch<N>([&](int i) PYPTO_LAMBDA {
    char* const to = row + (at.start + i * kLanes) * sizeof(T);
    if constexpr (std::is_same_v<T, Bf16> && N > 1) {
      if (i % 2 == 0) store_bf16_pair(to, values.parts[i], values.parts[i | 1]);
    } else {
      store_lanes<T>(to, values.parts[i], at.count);
    }
    return Floats{};
  });
}

// The hardware prefetcher follows long rows and adjacent rows, but not short rows of a wider
// tensor.
template <class T, int N>
PYPTO_INLINE void prefetch_later_row(Lines lines, int64_t row, int64_t cols, Segment<N> at) {
  constexpr int64_t kRowsAhead = 6, kLongRowBytes = 2048, kSize = sizeof(T);
  if (lines.stride <= cols * kSize || cols * kSize >= kLongRowBytes) return;
  PYPTO_UNROLL
  for (int i = 0; i < N * kLanes * kSize; i += kCacheLine)
    __builtin_prefetch(lines[row + kRowsAhead] + at.start * kSize + i);
}

template <auto Function, int N, class... Others>
PYPTO_INLINE Batch<N> apply_op(Batch<N> first, Others... others) {
  if constexpr (std::is_same_v<decltype(Function), op::Unary>) {
    if constexpr (Function == op::exp) return exponentials(first);
  }
  return make_batch<N>(
      [&](int i) PYPTO_LAMBDA { return lanewise<Function>(first.parts[i], others.parts[i]...); });
}

// A comparison that is evaluated only when a `select` uses it.
template <op::Compare Function, int N>
struct Test {
  Batch<N> left, right;
};

template <op::Compare Function, int N>
PYPTO_INLINE Test<Function, N> test(Batch<N> left, Batch<N> right) {
  return {left, right};
}

template <op::Compare Function, int N>
PYPTO_INLINE Batch<N> choose(Test<Function, N> test, Batch<N> if_set, Batch<N> if_clear) {
  return make_batch<N>([&](int i) PYPTO_LAMBDA {
    return holds(Function, test.left.parts[i], test.right.parts[i]) ? if_set.parts[i]
                                                                    : if_clear.parts[i];
  });
}

// The running reduction of one row. It adds in the same order as elementwise/part.h, so that fusion
// changes no result.
template <op::Binary Function>
class RowReduction {
 public:
  template <int N>
  PYPTO_INLINE void take(Batch<N> values, Segment<N> at) {
    if constexpr (N < kParts) {
      for (Floats part : values.parts) {
        const Floats used = first_lanes(part, at.count, neutral());
        if (!kIsSum) nans_.track(used, used);
        total_ = combine(total_, used);
      }
    } else {
      PYPTO_UNROLL
      for (int i = 0; !kIsSum && i < N; i += 2) nans_.track(values.parts[i], values.parts[i + 1]);
      total_ = combine(total_, tree([&](int i) PYPTO_LAMBDA { return values.parts[i]; }, combine));
    }
  }

  PYPTO_INLINE Floats lanes() const { return kIsSum ? total_ : nans_.propagate(total_); }

 private:
  static constexpr bool kIsSum = Function == op::add;
  // A maximum or minimum leaves NaN to `nans_`, which halves its instructions.
  static constexpr auto combine = [](Floats a, Floats b) PYPTO_LAMBDA {
    return kIsSum ? a + b : Function == op::maximum ? at_least(a, b) : at_most(a, b);
  };
  static PYPTO_INLINE Floats neutral() {
    return splat(kIsSum ? 0 : (Function == op::maximum ? -1 : 1) * __builtin_inff());
  }

  Floats total_ = neutral();
  NanLanes nans_;
};

// Folding one row's lanes is a long chain of latencies, so kLanes rows are collected and folded
// together.
template <op::Binary Function, class T>
class RowResults {
 public:
  PYPTO_INLINE void take(RowReduction<Function> total, int64_t row) {
    waiting_[std::uint64_t(row) % kLanes] = total.lanes();
  }

  // Call this after all of a row's `take` calls. The compiler would keep a reduction that outlives
  // this call on the stack.
  PYPTO_INLINE void flush(Lines to, int64_t row, int64_t rows) const {
    const int64_t last = std::uint64_t(row) % kLanes;
    if (last + 1 == kLanes || row + 1 == rows) store({to[row - last], to.stride}, last + 1);
  }

 private:
  // This is out of line, since a kernel's loops share it and would otherwise take longer to build.
  __attribute__((noinline)) void store(Lines to, int64_t count) const {
    if (count == kLanes && to.stride == sizeof(T))
      return store_lanes<T>(to.data, reduce_each<Function>(waiting_));
    for (int64_t i = 0; i < count; ++i) store_first<T>(to[i], reduce_lanes<Function>(waiting_[i]));
  }

  Floats waiting_[kLanes];
};

// Rounds a value as storing it to a tile of T and reading it back would.
template <class T>
PYPTO_INLINE Floats rounded(Floats value) {
  return Lanes<T>::unpack(Lanes<T>::pack(value));
}

template <class T, int N>
PYPTO_INLINE Batch<N> rounded(Batch<N> values) {
  return make_batch<N>([&](int i) PYPTO_LAMBDA { return rounded<T>(values.parts[i]); });
}

}  // namespace pypto
