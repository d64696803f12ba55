// A thread's cache of the stable operands that it has packed during this launch.
//
// The next output tile usually shares an operand with the last, so a launch starts with one slot,
// which stays in the CPU's cache. A small operand that is needed again after its eviction gets a
// new slot. The cache thus grows to hold the blocks that a kernel loops over repeatedly.
#pragma once

#include <vector>

#include "host/base/storage.h"
#include "host/base/view.h"

namespace pypto {

class PackedCache {
 public:
  static constexpr int64_t kMaxBytes = 16 << 20;

  struct Entry {
    char* panels;
    bool is_packed;  // if not, the caller must pack it
  };

  void clear() {
    slots_used_ = 1;
    slots_[0].operand = {};
    evicted_.clear();
  }

  Entry find(const View& operand, int64_t bytes) {
    Slot* oldest = slots_;
    for (Slot* slot = slots_; slot != slots_ + slots_used_; ++slot) {
      if (slot->operand == operand) return {use(*slot, bytes), true};
      if (slot->last_use < oldest->last_use) oldest = slot;
    }
    if (bytes > kSmallBytes) {
      clear();
      oldest = slots_;
    } else if (slots_used_ < kMaxSlots &&
               std::count(evicted_.begin(), evicted_.end(), operand.data)) {
      oldest = &slots_[slots_used_++];
    } else if (evicted_.size() < kMaxSlots) {
      evicted_.push_back(oldest->operand.data);
    }
    oldest->operand = operand;
    return {use(*oldest, bytes), false};
  }

 private:
  static constexpr int64_t kSmallBytes = 100 << 10;  // 128 x 128 in fp32, however packed
  static constexpr std::size_t kMaxSlots = 64;

  struct Slot {
    View operand;
    Storage storage;
    int64_t last_use = 0;
  };

  char* use(Slot& slot, int64_t bytes) {
    slot.last_use = ++clock_;
    return slot.storage.reserve_in_huge_pages(bytes);
  }

  Slot slots_[kMaxSlots];
  std::size_t slots_used_ = 1;
  std::vector<const char*> evicted_;  // the addresses of the first evicted operands
  int64_t clock_ = 0;
};

}  // namespace pypto
