// Weights that their user has promised not to change, and that were therefore packed once.
#pragma once

#include <optional>

#include "host/view.h"

namespace pypto {

// A dense matrix that products take as their right operand. Mirrored in targets/host/frozen.py.
struct FrozenWeight {
  char* data;
  int64_t bytes_per_element, is_bf16;
  int64_t depth, width;  // K and N
  int64_t by_columns;
  int64_t is_for_amx;
  // Panels that are all kPanelLanes wide, or else AMX's strips. Each is as deep as the weight.
  char* packed;

  View view() const;
  // Each launch asks this of every weight, which is too often to make a view.
  Hull hull() const { return {data, data + depth * width * bytes_per_element}; }
};

struct FrozenWeights {
  const FrozenWeight* first = nullptr;
  int64_t count = 0;
};

// Those that launches from this thread may use.
FrozenWeights frozen_weights();

// Some columns of a frozen weight, in all their depth.
struct FrozenPart {
  const char* packed;
  int64_t first_column;
};

std::optional<FrozenPart> find_frozen(FrozenWeights weights, const View& operand,
                                      bool for_amx = false);

}  // namespace pypto
