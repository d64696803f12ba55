#include "host/chip/elided_stores.h"

namespace pypto {
namespace {

constexpr std::size_t kMaxEntries = 64;

}  // namespace

void ElidedStores::add(const View& target, bool* is_needed) {
  const Hull hull = target.hull();
  // Usually a tile is rewritten with the same extent as last time, so its entry can be reused.
  if (Entry* newest = newest_overlapping(hull); newest && newest->view == target) {
    newest->is_needed = is_needed;
    return;
  }
  const auto is_covered = [&](const Entry& old) {
    return old.hull.overlaps(hull) && target.contains(old.view);
  };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_covered), entries_.end());
  if (!is_needed && !newest_overlapping(hull)) return;
  entries_.push_back({hull, target, is_needed});
  if (entries_.size() <= kMaxEntries) return;
  for (const Entry& entry : entries_) restart_if_elided(entry.hull);
  clear();
}

void ElidedStores::restart_if_elided(Hull hull) const {
  bool was_elided = false;
  for (const Entry& entry : entries_) {
    if (!entry.is_needed || !entry.hull.overlaps(hull)) continue;
    __atomic_store_n(entry.is_needed, true, __ATOMIC_RELAXED);
    was_elided = true;
  }
  if (was_elided) throw Restart{};
}

}  // namespace pypto
