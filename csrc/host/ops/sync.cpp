// Signals between cores. Within one core, ops run in program order and need no synchronization.
//
// A core counts what it sends on each channel. A wait goes ahead once every sender has sent more
// than the waiting core has received.
#include "host/chip/core.h"

namespace pypto {
namespace {

// The first channel of each group. Between the cube and vector core `v`, it is kLink + 16 v + id.
constexpr int kLink = 0;
constexpr int kVectorPair = 2 * kCrossCoreIds;
constexpr int kAllBlocks = 3 * kCrossCoreIds;
constexpr int kSyncAll = 4 * kCrossCoreIds;

// Calls `visit(channel)` for each channel that a flag uses: one, or one per vector core.
template <class Visit>
void for_each_channel(const Core& core, int64_t id, CrossCoreSyncMode mode, Visit visit) {
  // A cube core names its second vector core by adding 16 to a unicast id.
  const bool names_core = core.is_cube && mode == CrossCoreSyncMode::UNICAST_BLOCK;
  checked_index(id, names_core ? 2 * kCrossCoreIds : kCrossCoreIds);
  if (mode == CrossCoreSyncMode::INTER_BLOCK) return visit(kAllBlocks + id);
  if (mode == CrossCoreSyncMode::INTER_SUBBLOCK) return visit(kVectorPair + id);
  visit(kLink + kCrossCoreIds * core.subblock + id);
  if (core.is_cube && !names_core) visit(kLink + kCrossCoreIds + id);
}

bool have_all_sent(const Core& core, int64_t channel, bool cubes, bool vectors) {
  const Kernel& kernel = core.launch.kernel;
  const int64_t received = core.block.signals[core.place()].received[channel];
  const int first = cubes && kernel.cube ? 0 : 1;
  const int last = !vectors || !kernel.vector ? 0 : kernel.cube ? kVectorCores : 1;
  for (const Block* block : core.launch.blocks) {
    for (int place = first; place <= last; ++place) {
      if (block->signals[place].sent[channel] <= received) return false;
    }
  }
  return true;
}

bool has_arrived(const Core& core, int64_t channel) {
  if (channel >= kAllBlocks) return have_all_sent(core, channel, core.is_cube, !core.is_cube);
  const Signals* signals = core.block.signals;
  const auto from = [&](int place) {
    return signals[place].sent[channel] > signals[core.place()].received[channel];
  };
  if (channel >= kVectorPair) return from(1) && from(2);
  return from(core.is_cube ? 1 + channel / kCrossCoreIds : 0);
}

void count(Core& core, int64_t& counter) {
  ++counter;
  ++core.block.signal_count;
}

}  // namespace

void set_cross_core(Core& core, PipeType, int64_t id, CrossCoreSyncMode mode) {
  Signals& own = core.block.signals[core.place()];
  for_each_channel(core, id, mode, [&](int64_t channel) { count(core, own.sent[channel]); });
}

bool wait_cross_core(Core& core, PipeType, int64_t id, CrossCoreSyncMode mode) {
  bool is_ready = true;
  for_each_channel(core, id, mode,
                   [&](int64_t channel) { is_ready &= has_arrived(core, channel); });
  if (!is_ready) return false;
  Signals& own = core.block.signals[core.place()];
  for_each_channel(core, id, mode, [&](int64_t channel) { count(core, own.received[channel]); });
  return true;
}

bool sync_all(Core& core, SyncCoreType type) {
  const int channel = kSyncAll + static_cast<int>(type);
  Signals& own = core.block.signals[core.place()];
  if (own.sent[channel] == own.received[channel]) count(core, own.sent[channel]);
  if (!have_all_sent(core, channel, type != SyncCoreType::AIV_ONLY,
                     type != SyncCoreType::AIC_ONLY)) {
    return false;
  }
  count(core, own.received[channel]);
  return true;
}

}  // namespace pypto
