// GEMM on Intel's matrix unit, AMX.
#pragma once

#include "host/base/view.h"
#include "host/gemm/common/frozen.h"

namespace pypto::amx {

// A product's first rows go to `top`, and the rest to `bottom`, which is laid out alike or empty.
// Nothing outside the two is written, and they are read only if the product accumulates. They have
// the sums' dtype, or may be bf16 if the operands are bf16 and the product does not accumulate.
struct Target {
  View top, bottom;
  bool accumulates;
};

struct Operand {
  View view;
  bool is_stable;  // unchanged for the rest of the launch, so it may stay packed
  std::optional<FrozenPart> frozen = {};
};

#if defined(__AMX_TILE__)

// Whether this process may use AMX, and AMX is faster than SIMD for this product.
bool is_profitable(const View& left, const View& right);

// Returns how many of the first rows are done. That is all of them, unless an fp32 or fp16 operand
// has a value that bf16 pieces cannot stand for. If the target accumulates, the rest are unchanged.
int64_t multiply(const Target& target, const Operand& left, const Operand& right);

void clear_packed_cache();

// A frozen weight is packed as the streamed operand. `weight` has K as its columns.
int64_t frozen_bytes(const View& weight);
void freeze(char* packed, const View& weight);

#else

inline bool is_profitable(const View&, const View&) { return false; }
inline int64_t multiply(const Target&, const Operand&, const Operand&) { return 0; }
inline void clear_packed_cache() {}
inline int64_t frozen_bytes(const View&) { return 0; }
inline void freeze(char*, const View&) {}

#endif

}  // namespace pypto::amx
