// Combines the lanes of one vector.
#pragma once

#include <utility>

#include "host/base/simd.h"

namespace pypto {

template <int Distance, class V, std::size_t... Lane>
PYPTO_INLINE V swap_lanes(V lanes, std::index_sequence<Lane...>) {
  return V{lanes[Lane ^ Distance]...};
}

// Leaves in the first lane the combination of the first Width lanes.
template <int Width, class V, class Function>
PYPTO_INLINE V fold(V lanes, Function combine) {
  if constexpr (Width == 1) {
    return lanes;
  } else {
    const V upper =
        swap_lanes<Width / 2>(lanes, std::make_index_sequence<sizeof(V) / sizeof(lanes[0])>{});
    return fold<Width / 2>(combine(lanes, upper), combine);
  }
}

}  // namespace pypto
