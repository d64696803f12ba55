// Comes before a generated source, in place of what bisheng builds in. It is precompiled.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "intrinsics.h"

#define __CCE_AICORE__
#define __NPU_ARCH__ 3510
#define PTO_COMM_NOT_SUPPORTED
#define _DEBUG               // turns on PTO-ISA's own assertions
#define __PTO_TPRINT_A2A3__  // leaves out the printing of tiles, which is not standard C++

#define __global__
#define __aicore__
#define __tf__
#define __in__
#define __out__
#define __simt_vf__
#define __simt_callee__
#define __simd_callee__
#define __simd_vf__
#define __VEC_SCOPE__
#define __launch_bounds__(threads)
#define LAUNCH_BOUND(threads)
#define __cce_get_tile_ptr(tile) tile
#define __ssbuf__ __attribute__((address_space(9)))

// type.hpp is standard C++ only for the cost model, where it would also make bf16 an fp16.
#define __COSTMODEL
#define bfloat16_t cost_model_bfloat16_t
#include <pto/common/type.hpp>
#undef bfloat16_t
#undef __COSTMODEL
// Forced inlining would be most of a kernel's build.
#undef PTO_INLINE
#define PTO_INLINE inline

// memory.hpp returns string literals as pointers to global memory.
#pragma push_macro("__gm__")
#undef __gm__
#define __gm__
#include <pto/common/memory.hpp>
#pragma pop_macro("__gm__")

using std::max;
using std::min;

// PTO-ISA names this in a function that no kernel of ours calls.
int32_t atomicAdd(__gm__ int32_t*, int32_t);

namespace cce {
constexpr auto printf = device_print;
}

#include "ascend/kernel.h"

namespace chip {

template <class... Parameters, size_t... I>
void call(void (*entry)(Parameters...), const uint64_t* cells, std::index_sequence<I...>) {
  entry(*reinterpret_cast<const Parameters*>(cells + I)...);
}

// Calls a kernel's entry, with each argument at the start of an 8-byte cell.
template <class... Parameters>
void call(void (*entry)(Parameters...), const uint64_t* cells) {
  call(entry, cells, std::index_sequence_for<Parameters...>());
}

}  // namespace chip
