// One on-chip memory: bytes, and the writes to them that have been put off.
//
// Copying a tile through L1 and L0 would be wasted work on a CPU. So a write whose source cannot
// change during the launch is only noted. A reader that asks for the same tile is sent to that
// source, and any other access to those bytes first carries the write out. Either way a kernel sees
// what it would have seen had every write been immediate.
#pragma once

#include <variant>
#include <vector>

#include "host/gemm.h"
#include "host/storage.h"
#include "host/view.h"

namespace pypto {

// Data to read. It is stable if it stays the same for the rest of the launch.
struct Source {
  View view;
  bool is_stable;
};

class Buffer {
 public:
  Buffer(const char* name, int64_t capacity);

  char* at(int64_t address) const { return data_ + address; }

  // Each view must lie in this buffer. `tile` starts at a tile's first element.
  Source read(const View& tile, int64_t row, int64_t col, int64_t rows, int64_t cols);
  void prepare_write(const View& target);
  void prepare_update(const View& target);
  void assign(const View& target, const Source& source);
  void assign(const View& target, Product product);

  void discard_pending() { pending_.clear(); }
  void fill(char value) { std::memset(data_, value, capacity_); }

 private:
  struct Write {
    View target;
    std::variant<View, Product> value;
  };

  void check(const View& view) const;
  Write* newest_overlapping(const View& view);
  void defer(Write write);
  void drop_covered(const View& target);
  void settle(const View& view);

  const char* name_;
  int64_t capacity_;
  Storage storage_;
  char* data_;
  std::vector<Write> pending_;  // oldest first
};

}  // namespace pypto
