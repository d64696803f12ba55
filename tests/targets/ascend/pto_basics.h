// Includes the two headers of PTO-ISA that clang cannot read as they stand. `half` comes first.
#pragma once

// type.hpp is standard C++ only for the cost model, where it would also make bf16 an fp16.
#define __COSTMODEL
#define bfloat16_t cost_model_bfloat16_t
#include <pto/common/type.hpp>
#undef bfloat16_t
#undef __COSTMODEL

// memory.hpp returns string literals as pointers to global memory.
#pragma push_macro("__gm__")
#undef __gm__
#define __gm__
#include <pto/common/memory.hpp>
#pragma pop_macro("__gm__")

using std::max;
using std::min;
