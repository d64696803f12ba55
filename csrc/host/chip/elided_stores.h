// Tracks the stores to one on-chip memory that fused loops, moves and products have elided.
//
// Most of what a run of vector ops writes is never read again. Proving that would need every valid
// shape and every alias, so the engine speculates. Each store has an `is_needed` flag, and is
// elided while that flag is false. If elided bytes are then read, the flag is set for the rest of
// the process, and the block starts again.
#pragma once

#include <vector>

#include "host/base/view.h"

namespace pypto {

// This is thrown to run a block again. So only a kernel that reads no tensor that it writes may
// elide stores.
struct Restart {};

class ElidedStores {
 public:
  // `is_needed` is the flag of the store that would have written `target`.
  void elide(const View& target, bool* is_needed) { add(target, is_needed); }

  PYPTO_INLINE void track_write(const View& target, Hull hull) {
    if (newest_overlapping(hull)) add(target, nullptr);
  }

  PYPTO_INLINE void check_read(const View& wanted, Hull hull) {
    const Entry* entry = newest_overlapping(hull);
    if (entry && (entry->is_needed || !entry->view.contains(wanted))) restart_if_elided(hull);
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    Hull hull;
    View view;
    bool* is_needed;  // null for a real write, which may cover only part of an elided one
  };

  PYPTO_INLINE Entry* newest_overlapping(Hull hull) {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      if (entry->hull.overlaps(hull)) return &*entry;
    }
    return nullptr;
  }

  void add(const View& target, bool* is_needed);
  void restart_if_elided(Hull hull) const;

  std::vector<Entry> entries_;  // oldest first
};

}  // namespace pypto
