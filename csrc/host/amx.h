// Products on Intel's matrix unit, AMX.
#pragma once

#include "host/frozen.h"
#include "host/view.h"

namespace pypto::amx {

// Where a product's rows go: to `top`, and then to `bottom`, which is laid out alike or empty.
// Nothing outside them is written, and they are read only if the product accumulates. They have the
// sums' dtype, or are bf16 if the operands are and the product does not accumulate.
struct Target {
  View top, bottom;
  bool accumulates;
};

struct Operand {
  View view;
  bool is_stable;  // for the rest of the launch, so that it may stay packed
  std::optional<FrozenPart> frozen = {};
};

#if defined(__AMX_TILE__)

// Whether the unit is there for this process, and quicker than vectors at this product.
bool suits(const View& left, const View& right);

// Returns how many of the first rows are done. That is all of them, unless an fp32 or fp16 operand
// has a value that bf16 pieces cannot stand for. If the target accumulates, the rest are unchanged.
int64_t multiply(const Target& target, const Operand& left, const Operand& right);

void forget_operands();

// A frozen weight is kept in the form in which it streams by. Here it has K as its columns.
int64_t frozen_bytes(const View& weight);
void freeze(char* packed, const View& weight);

#else

inline bool suits(const View&, const View&) { return false; }
inline int64_t multiply(const Target&, const Operand&, const Operand&) { return 0; }
inline void forget_operands() {}
inline int64_t frozen_bytes(const View&) { return 0; }
inline void freeze(char*, const View&) {}

#endif

}  // namespace pypto::amx
