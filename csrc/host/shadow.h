// For each byte of a memory: the access that wrote it last, and those that have used it since.
#pragma once

#include <iterator>
#include <map>
#include <vector>

#include "host/types.h"

namespace pypto {

constexpr int64_t kNoAccess = -1;

class Shadow {
 public:
  struct History {
    int64_t writer = kNoAccess;
    std::vector<int64_t> users;  // reads and atomic adds
    bool is_stale = false;       // left over from a larger load, or written only to round a line up
  };

  // Calls `visit(begin, end, history)` for each stretch of one history, in order.
  template <class Visit>
  void for_each(char* begin, char* end, Visit visit) {
    const auto last = split(end);
    for (auto stretch = split(begin); stretch != last; ++stretch) {
      visit(stretch->first, std::next(stretch)->first, stretch->second);
    }
  }

  void overwrite(char* begin, char* end, int64_t writer) {
    const auto last = split(end), first = split(begin);
    first->second = {writer, {}, false};
    stretches_.erase(std::next(first), last);
  }

  // An estimate: each stretch is a node of a tree, with a short list of users.
  int64_t bytes() const { return stretches_.size() * 128; }

 private:
  // A stretch runs from its key to the next key.
  using Stretches = std::map<char*, History>;

  Stretches::iterator split(char* at) {
    const auto next = stretches_.upper_bound(at), containing = std::prev(next);
    return containing->first == at ? containing
                                   : stretches_.emplace_hint(next, at, containing->second);
  }

  Stretches stretches_ = {{nullptr, History{}}};
};

}  // namespace pypto
