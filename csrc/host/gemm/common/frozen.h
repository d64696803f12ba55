// Weights that their user has promised not to change, and that were therefore packed once.
#pragma once

#include <optional>

#include "host/base/view.h"

namespace pypto {

// A dense matrix that GEMMs take as their right operand. targets/host/frozen.py mirrors this.
struct FrozenWeight {
  char* data;
  int64_t bytes_per_element, is_bf16;
  int64_t depth, width;  // K and N
  int64_t by_columns;
  int64_t is_for_amx;
  // The packed copy: panels that are all kPanelLanes wide, or AMX strips. Each spans all of K.
  char* packed;

  View view() const;
  // Each launch asks for every weight's hull, so this avoids building a view.
  Hull hull() const { return {data, data + depth * width * bytes_per_element}; }
};

struct FrozenWeights {
  const FrozenWeight* first = nullptr;
  int64_t count = 0;
};

// The weights that launches from this thread may use.
FrozenWeights frozen_weights();

// Some columns of a frozen weight, over all of K.
struct FrozenPart {
  const char* packed;
  int64_t first_column;
};

std::optional<FrozenPart> find_frozen(FrozenWeights weights, const View& operand,
                                      bool for_amx = false);

}  // namespace pypto
