// Cross-core flags. Within one core, ops run in program order and need no synchronization.
#include "host/core.h"

namespace pypto {
namespace {

// A cube core names its second vector core by adding 16 to a unicast id.
int64_t id_count(const Core& core, CrossCoreSyncMode mode) {
  return core.is_cube && mode == CrossCoreSyncMode::UNICAST_BLOCK ? 2 * kCrossCoreIds
                                                                  : kCrossCoreIds;
}

// The one or two counters that a set raises, or that a wait lowers.
struct Counters {
  int64_t *first, *second;
};

Counters counters_of(Core& core, int64_t id, CrossCoreSyncMode mode, bool is_set) {
  checked_index(id, id_count(core, mode));
  Signals& signals = core.block.signals;
  const int self = core.subblock;
  if (mode == CrossCoreSyncMode::INTER_SUBBLOCK) {
    auto& pair = signals.between_vectors;
    return is_set ? Counters{&pair[0][self][id], &pair[1][self][id]}
                  : Counters{&pair[self][0][id], &pair[self][1][id]};
  }
  auto& link = core.is_cube == is_set ? signals.to_vector : signals.to_cube;
  if (!core.is_cube) return {&link[self][id], nullptr};
  if (mode == CrossCoreSyncMode::UNICAST_BLOCK)
    return {&link[id / kCrossCoreIds][id % kCrossCoreIds], nullptr};
  return {&link[0][id], &link[1][id]};
}

void change(Core& core, Counters counters, int64_t amount) {
  *counters.first += amount;
  if (counters.second) *counters.second += amount;
  ++core.block.signal_count;
}

}  // namespace

void set_cross_core(Core& core, PipeType, int64_t id, CrossCoreSyncMode mode) {
  change(core, counters_of(core, id, mode, true), 1);
}

bool wait_cross_core(Core& core, PipeType, int64_t id, CrossCoreSyncMode mode) {
  const Counters counters = counters_of(core, id, mode, false);
  if (*counters.first == 0 || (counters.second && *counters.second == 0)) return false;
  change(core, counters, -1);
  return true;
}

}  // namespace pypto
