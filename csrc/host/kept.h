// The stable operands that a thread has packed during this launch.
//
// The next output tile usually shares the last one, so a launch starts with one slot, which stays
// in the cache. A small operand that comes back after it lost its slot earns another. That keeps
// the blocks that a kernel goes through again and again.
#pragma once

#include <vector>

#include "host/storage.h"
#include "host/view.h"

namespace pypto {

class KeptPanels {
 public:
  static constexpr int64_t kMaxBytes = 16 << 20;

  struct Room {
    char* panels;
    bool is_packed;  // if not, the caller must pack it
  };

  void clear() {
    slots_used_ = 1;
    slots_[0].operand = {};
    lost_.clear();
  }

  Room find(const View& operand, int64_t bytes) {
    Slot* oldest = slots_;
    for (Slot* slot = slots_; slot != slots_ + slots_used_; ++slot) {
      if (slot->operand == operand) return {use(*slot, bytes), true};
      if (slot->last_use < oldest->last_use) oldest = slot;
    }
    if (bytes > kSmallBytes) {
      clear();
      oldest = slots_;
    } else if (slots_used_ < kMaxSlots && std::count(lost_.begin(), lost_.end(), operand.data)) {
      oldest = &slots_[slots_used_++];
    } else if (lost_.size() < kMaxSlots) {
      lost_.push_back(oldest->operand.data);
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
    return slot.storage.reserve_unfragmented(bytes);
  }

  Slot slots_[kMaxSlots];
  std::size_t slots_used_ = 1;
  std::vector<const char*> lost_;  // where the first operands to lose their slots start
  int64_t clock_ = 0;
};

}  // namespace pypto
