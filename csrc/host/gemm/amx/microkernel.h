// The AMX microkernel: 32 x 32 sums, from one strip of each operand.
//
// The operands are called `rows` and `lanes`, after the axis of the sums that each gives. Registers
// 0 to 3 hold the sums, 4 and 5 the halves of `rows`, and 6 and 7 the halves of `lanes`.
// Instructions are inline assembly, since GCC's intrinsics do not declare that they touch memory.
#pragma once

#include "host/base/simd.h"
#include "host/gemm/amx/pack.h"

namespace pypto::amx {

// PyTorch configures the tile registers differently, so each GEMM configures and releases them.
struct Registers {
  Registers() {
    static constexpr struct alignas(64) {
      std::uint8_t palette[16] = {1};
      std::uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~Registers() { asm volatile("tilerelease"); }
};

// With `streams`, the load has a hint that keeps it from evicting the other operand from L1.
template <int Register>
PYPTO_INLINE void load_square(const char* from, int64_t stride, bool streams = false) {
  if (streams) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(Register)
                 : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(Register)
                 : "memory");
  }
}

template <int Register>
PYPTO_INLINE void store_square(char* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(Register) : "memory");
}

template <DataType Type, int Row, int Lane>
PYPTO_INLINE void multiply_squares() {
  if constexpr (Type == DataType::INT8) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(2 * Row + Lane), "i"(4 + Row), "i"(6 + Lane));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(2 * Row + Lane), "i"(4 + Row), "i"(6 + Lane));
  }
}

struct Strips {
  const char* rows;  // packed, or read in place
  int64_t row_bytes, half_bytes, chunk_bytes;
  const char* lanes;
  int64_t chunks;
  const char* const* prefetches;  // addresses to bring into the L2 cache
  int64_t prefetches_per_step;
};

// How many products of pieces one chunk of K takes. Fp32 has nine and omits the three smallest.
// Each of those is at most 2^-23 of the whole product, and usually well below one rounding.
constexpr int steps_of(DataType dtype) {
  return pieces_of(dtype) == 3 ? 6 : pieces_of(dtype) * pieces_of(dtype);
}

// Leaves the sums in the registers. `Rows` and `Lanes` count the half strips in use, 1 or 2.
template <DataType Type, int Rows, int Lanes>
void multiply_strips(const Strips& strips) {
  const char *rows, *lanes;
  const int64_t row_bytes = strips.row_bytes, half_bytes = strips.half_bytes;
  const int64_t rows_step = strips.chunk_bytes, prefetch_count = strips.prefetches_per_step;
  const char* const* prefetches = strips.prefetches;
  // The streaming hint is of no use if K is short, since both operands then fit in the L1 cache.
  // Nor is it for fp32 and fp16, whose rows do not fit in any case.
  const bool streams = pieces_of(Type) == 1 && strips.chunks > 4;

  // A piece number of -1 reuses the piece that the previous step left in the registers.
  const auto step = [&](int row_piece, int lane_piece) PYPTO_LAMBDA {
    const char* const a = rows + row_piece * 2 * kSquareBytes;
    const char* const b = lanes + lane_piece * 2 * kSquareBytes;
    if (row_piece >= 0) load_square<4>(a, row_bytes);
    if (lane_piece >= 0) load_square<6>(b, kLineBytes, streams);
    multiply_squares<Type, 0, 0>();
    if (Lanes == 2 && lane_piece >= 0) load_square<7>(b + kSquareBytes, kLineBytes, streams);
    if (Lanes == 2) multiply_squares<Type, 0, 1>();
    if (Rows == 2 && row_piece >= 0) load_square<5>(a + half_bytes, row_bytes);
    if (Rows == 2) multiply_squares<Type, 1, 0>();
    if (Rows == 2 && Lanes == 2) multiply_squares<Type, 1, 1>();
    for (int64_t i = 0; i < prefetch_count; ++i) __builtin_prefetch(*prefetches++, 0, 2);
  };

  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  const auto along_k = [&](auto take_chunk) PYPTO_LAMBDA {
    rows = strips.rows, lanes = strips.lanes;
    for (int64_t left = strips.chunks; left; --left, rows += rows_step, lanes += chunk_bytes(Type))
      take_chunk();
  };
  if constexpr (Type == DataType::FP32) {
    // The small pieces are added first, while the sums are still small enough to round negligibly.
    along_k([&]() PYPTO_LAMBDA { step(2, 0), step(1, -1), step(-1, 1), step(0, -1), step(-1, 2); });
  }
  if constexpr (Type == DataType::FP16) {
    along_k([&]() PYPTO_LAMBDA { step(1, 0), step(-1, 1), step(0, -1), step(-1, 0); });
  } else {
    along_k([&]() PYPTO_LAMBDA { step(0, 0); });
  }
}

using BlockKernel = void (*)(const Strips&);

// The first index says whether `rows` has a second half, and the second whether `lanes` has.
template <DataType Type>
constexpr BlockKernel kBlockKernels[2][2] = {
    {multiply_strips<Type, 1, 1>, multiply_strips<Type, 1, 2>},
    {multiply_strips<Type, 2, 1>, multiply_strips<Type, 2, 2>}};

}  // namespace pypto::amx
