// Comes before a generated source, in place of what bisheng builds in. It is precompiled.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "intrinsics.h"

#define _DEBUG               // turns on PTO-ISA's own assertions
#define __PTO_TPRINT_A2A3__  // leaves out the printing of tiles, which is not standard C++

#include "../../pto_basics.h"

// Forced inlining would be most of a kernel's build.
#undef PTO_INLINE
#define PTO_INLINE inline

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
