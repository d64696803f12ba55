// Reductions across the lanes of vectors.
#pragma once

#include "host/base/lane_fold.h"
#include "host/elementwise/functions.h"

namespace pypto {

// Loops process this many vectors at once, whose independent chains of ops hide each op's latency.
constexpr int kParts = kVectorBytes == 64 ? 4 : 2;

// Combines kParts values as a tree, which has less latency and rounds less than a chain.
template <class Part, class Function>
PYPTO_INLINE auto tree(Part part, Function combine) {
  const auto first = combine(part(0), part(1));
  if constexpr (kParts == 2) return first;
  if constexpr (kParts == 4) return combine(first, combine(part(2), part(3)));
}

template <class V>
PYPTO_INLINE V first_lanes(V lanes, int64_t count, V otherwise) {
  V numbers = {};
  PYPTO_UNROLL
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(lanes[0]); ++lane) numbers[lane] = lane;
  return numbers < V{} + std::decay_t<decltype(lanes[0])>(count) ? lanes : otherwise;
}

using Doubles = Vector<double>;

// Lanes hold the largest terms of a row's sum, so they are added in fp64 and rounded only once.
PYPTO_INLINE Doubles sum_of_halves(Floats lanes) {
#if defined(__AVX2__)
  // Left to itself, GCC converts a quarter at a time, by way of the stack.
  Doubles low, high;
#if defined(__AVX512F__)
  asm("vcvtps2pd %t2, %0; vextractf64x4 $1, %2, %t1; vcvtps2pd %t1, %1"
      : "=&v"(low), "=v"(high)
      : "v"(lanes));
#else
  asm("vcvtps2pd %x2, %0; vextractf128 $1, %2, %x1; vcvtps2pd %x1, %1"
      : "=&x"(low), "=x"(high)
      : "x"(lanes));
#endif
#else
  const Doubles low = {lanes[0], lanes[1]}, high = {lanes[2], lanes[3]};
#endif
  return low + high;
}

template <op::Binary Function>
constexpr auto kCombine = [](auto a, auto b) PYPTO_LAMBDA { return lanewise<Function>(a, b); };

// Reduces a vector's lanes into its first lane.
template <op::Binary Function>
PYPTO_INLINE Floats reduce_lanes(Floats lanes) {
  if constexpr (Function != op::add) return fold<kLanes>(lanes, kCombine<Function>);
  return splat(fold<kLanes / 2>(sum_of_halves(lanes), kCombine<op::add>)[0]);
}

template <int Distance, class V, std::size_t... Lane>
PYPTO_INLINE V blend(V if_clear, V if_set, std::index_sequence<Lane...>) {
  using Mask = decltype(if_set == if_set);
  return Mask{(Lane & Distance ? -1 : 0)...} ? if_set : if_clear;
}

// Folds `Width` vectors at once, in the same order as `fold` but in far fewer steps. Lane i of the
// result is the fold of `vector(i)`.
template <int Width, int Distance = 1, int First = 0, class Source, class Function>
PYPTO_INLINE auto fold_each(Source vector, Function combine) {
  if constexpr (Distance == Width) {
    return vector(First);
  } else {
    const auto a = fold_each<Width, 2 * Distance, First>(vector, combine);
    const auto b = fold_each<Width, 2 * Distance, First + Distance>(vector, combine);
    constexpr auto kAll = std::make_index_sequence<Width>{};
    // The lower lane comes first, since the maximum or minimum of two zeros has the first one's
    // sign.
    return combine(blend<Distance>(a, swap_lanes<Distance>(b, kAll), kAll),
                   blend<Distance>(swap_lanes<Distance>(a, kAll), b, kAll));
  }
}

// Lane i of the result is what `reduce_lanes` gives for `vectors[i]`.
template <op::Binary Function>
PYPTO_INLINE Floats reduce_each(const Floats (&vectors)[kLanes]) {
  if constexpr (Function != op::add) {
    return fold_each<kLanes>([&](int i) PYPTO_LAMBDA { return vectors[i]; }, kCombine<Function>);
  } else {
    using Half = Vector<float, kVectorBytes / 2>;
    Half halves[2];
    for (int half = 0; half < 2; ++half) {
      const Floats* const first = vectors + half * kLanes / 2;
      const auto widened = [&](int i) PYPTO_LAMBDA { return sum_of_halves(first[i]); };
      halves[half] =
          __builtin_convertvector(fold_each<kLanes / 2>(widened, kCombine<op::add>), Half);
    }
    return load_bytes<Floats>(halves);
  }
}

// The lanes in which a NaN has been seen.
class NanLanes {
 public:
#if defined(__AVX512F__)
  PYPTO_INLINE void track(Floats a, Floats b) {
    asm("vcmpordps %2, %1, %0%{%0%}" : "+Yk"(are_numbers_) : "v"(a), "v"(b));
  }
  PYPTO_INLINE Floats propagate(Floats values) const {
    Floats result = splat(__builtin_nanf(""));
    asm("vmovaps %1, %0%{%2%}" : "+v"(result) : "v"(values), "Yk"(are_numbers_));
    return result;
  }

 private:
  std::uint16_t are_numbers_ = 0xffff;
#else
  PYPTO_INLINE void track(Floats a, Floats b) {
#if defined(__AVX2__)
    asm("vcmpunordps %1, %0, %0" : "+x"(a) : "x"(b));
    seen_ |= Ints(a);
#else
    seen_ |= (a != a) | (b != b);
#endif
  }
  PYPTO_INLINE Floats propagate(Floats values) const {
    return seen_ ? splat(__builtin_nanf("")) : values;
  }

 private:
  Ints seen_ = {};
#endif
};

}  // namespace pypto
