// Packs a frozen weight for SIMD or for AMX. targets/host/frozen.py calls these.
#include "host/gemm/amx/amx_gemm.h"
#include "host/gemm/simd/pack.h"

namespace pypto {

extern "C" int64_t pypto_frozen_bytes(const FrozenWeight* weight) {
  return (weight->is_for_amx ? amx::frozen_bytes : frozen_panel_bytes)(weight->view().transposed());
}

// The packed copy must start as zeros. Returns false if memory ran out.
extern "C" bool pypto_freeze(const FrozenWeight* weight) {
  try {
    (weight->is_for_amx ? amx::freeze : pack_frozen_panels)(weight->packed,
                                                            weight->view().transposed());
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

}  // namespace pypto
