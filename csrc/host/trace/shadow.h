// Shadow memory: for each byte, the access that wrote it last, and those that have used it since.
#pragma once

#include <iterator>
#include <map>
#include <vector>

#include "host/base/types.h"

namespace pypto {

constexpr int64_t kNoAccess = -1;

class Shadow {
 public:
  struct History {
    int64_t writer = kNoAccess;
    std::vector<int64_t> users;  // reads and atomic adds
    bool is_stale = false;       // left over from a larger load, or written only to round a line up
  };

  // Calls `visit(begin, end, history)` for each interval that has one history, in order.
  template <class Visit>
  void for_each(char* begin, char* end, Visit visit) {
    const auto last = split(end);
    for (auto interval = split(begin); interval != last; ++interval) {
      visit(interval->first, std::next(interval)->first, interval->second);
    }
  }

  void overwrite(char* begin, char* end, int64_t writer) {
    const auto last = split(end), first = split(begin);
    first->second = {writer, {}, false};
    intervals_.erase(std::next(first), last);
  }

  // This is an estimate: each interval is a node of a tree, with a short list of users.
  int64_t bytes() const { return intervals_.size() * 128; }

 private:
  // An interval runs from its key to the next key.
  using Intervals = std::map<char*, History>;

  Intervals::iterator split(char* at) {
    const auto next = intervals_.upper_bound(at), containing = std::prev(next);
    return containing->first == at ? containing
                                   : intervals_.emplace_hint(next, at, containing->second);
  }

  Intervals intervals_ = {{nullptr, History{}}};
};

}  // namespace pypto
