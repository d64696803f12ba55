// The stores to one on-chip memory that were left out: by loops, and by moves and products.
//
// Most of what a run of vector ops writes is never read again. Proving that would take every valid
// shape and every alias, so a loop just tries: it skips each store not yet known to be needed. If
// such bytes are then read, the store is marked as needed for good, and the block starts again.
#pragma once

#include <vector>

#include "host/view.h"

namespace pypto {

// Thrown to run a block again. Only kernels that read nothing that they write skip stores.
struct Restart {};

class SkippedStores {
 public:
  // `is_needed` is the flag of the store that left `target` out.
  void skip(const View& target, bool* is_needed) { add(target, is_needed); }

  PYPTO_INLINE void note_write(const View& target, Hull hull) {
    if (newest_overlapping(hull)) add(target, nullptr);
  }

  PYPTO_INLINE void check_read(const View& wanted, Hull hull) {
    const Entry* entry = newest_overlapping(hull);
    if (entry && (entry->is_needed || !entry->view.contains(wanted))) restart_if_skipped(hull);
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    Hull hull;
    View view;
    bool* is_needed;  // null for a real write, which may cover only part of a skipped one
  };

  PYPTO_INLINE Entry* newest_overlapping(Hull hull) {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      if (entry->hull.overlaps(hull)) return &*entry;
    }
    return nullptr;
  }

  void add(const View& target, bool* is_needed);
  void restart_if_skipped(Hull hull) const;

  std::vector<Entry> entries_;  // oldest first
};

}  // namespace pypto
