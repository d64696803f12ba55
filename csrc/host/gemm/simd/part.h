// The GEMM and GEMV loops, built once for each dtype: see base/dtype_table.h.
#pragma once

#include "host/gemm/simd/gemv_loops.h"
#include "host/gemm/simd/microkernel.h"
#include "host/gemm/simd/table.h"

namespace pypto {

// The floats of 8 and 4 bits come as plain bytes, and are widened as they are packed.
template <class T>
bool install_gemm(DataType dtype) {
  if constexpr (std::is_same_v<T, std::uint8_t>) {
    return install(dtype, GemmPart{kMicrokernels<FloatWords>.data(), nullptr});
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return install(dtype, GemmPart{kMicrokernels<Int8Quads>.data(), multiply_by_dots<T>});
  } else {
    using Kind = std::conditional_t<std::is_same_v<T, Bf16>, Bf16Pairs, FloatWords>;
    return install(dtype, GemmPart{kMicrokernels<Kind>.data(), float_gemv<T>});
  }
}

}  // namespace pypto
