// Multiplies in registers, with enough independent sums to keep every pipe of one core busy.
#include "host/microkernel.h"

namespace pypto {
namespace {

constexpr int kSums = kRows * kVectors;

template <class Kind>
int64_t spin(int64_t rounds) {
  Floats sums[kSums] = {};
  Words factor = Words(splat(0.001f));
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) {
      sum = Kind::step(sum, factor, factor);
      asm volatile("" : "+v"(sum), "+v"(factor));
    }
  }
  return 2 * rounds * kSums * kLanes;
}

}  // namespace

// Returns the number of floating-point operations that it did.
extern "C" int64_t peak(int64_t rounds, bool in_bf16) {
  return in_bf16 && kHasBf16Dots ? 2 * spin<Bf16Pairs>(rounds) : spin<FloatWords>(rounds);
}

}  // namespace pypto
