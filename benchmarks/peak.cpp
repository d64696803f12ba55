// Multiplies in registers, with enough independent sums to keep every pipe of one core busy.
#include <random>

#include "host/gemm/amx/microkernel.h"
#include "host/gemm/simd/microkernel.h"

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

#if defined(__AMX_TILE__)
// The engine must have run a product on the unit, since that asks Linux for it.
int64_t spin_on_amx(int64_t rounds) {
  alignas(amx::kLineBytes) std::uint16_t values[4 * amx::kSquareBytes / 2];
  // Between 1/2 and 2, of either sign. With zeros the unit would draw less power, and run faster.
  std::minstd_rand random;
  for (std::uint16_t& bits : values) bits = 0x3f00 | (random() & 0x80ff);
  const char* const squares = reinterpret_cast<const char*>(values);
  const amx::Registers registers;
  amx::load_square<4>(squares, amx::kLineBytes);
  amx::load_square<5>(squares + amx::kSquareBytes, amx::kLineBytes);
  amx::load_square<6>(squares + 2 * amx::kSquareBytes, amx::kLineBytes);
  amx::load_square<7>(squares + 3 * amx::kSquareBytes, amx::kLineBytes);
  for (int64_t round = 0; round < rounds; ++round) {
    amx::multiply_squares<DataType::BF16, 0, 0>();
    amx::multiply_squares<DataType::BF16, 0, 1>();
    amx::multiply_squares<DataType::BF16, 1, 0>();
    amx::multiply_squares<DataType::BF16, 1, 1>();
  }
  return 2 * rounds * 32 * 32 * 32;
}
#endif

}  // namespace

// Returns the number of floating-point operations that it did.
extern "C" int64_t peak(int64_t rounds, bool in_bf16) {
#if defined(__AMX_TILE__)
  if (in_bf16) return spin_on_amx(rounds / 16);
#endif
  return in_bf16 && kHasBf16Dots ? 2 * spin<Bf16Pairs>(rounds) : spin<FloatWords>(rounds);
}

}  // namespace pypto
