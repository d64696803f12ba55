// One on-chip memory: its bytes, and the writes to them that have been deferred.
//
// Copying a tile through L1 and L0 would be wasted work on a CPU. So a write whose source cannot
// change during the launch is deferred: the buffer only remembers the source. A read of the same
// tile goes to that source, and any other access to those bytes first carries the write out. Either
// way a kernel sees what it would have seen had every write been immediate.
//
// L0C defers products in the same way. An operand that lies in L1 can change, so L1 knows L0C as
// its `dependent`, and makes it compute such products before the operand is overwritten.
#pragma once

#include <variant>
#include <vector>

#include "host/base/storage.h"
#include "host/base/view.h"
#include "host/chip/elided_stores.h"
#include "host/gemm/gemm.h"

namespace pypto {

// Data to read. It is stable if it stays the same for the rest of the launch.
struct Source {
  View view;
  bool is_stable;
};

class Buffer {
 public:
  // The deferred products in `dependent` may have their operands in this buffer.
  Buffer(const char* name, int64_t capacity, Buffer* dependent = nullptr);

  char* at(int64_t address) const { return data_ + address; }
  Hull hull() const { return {data_, data_ + capacity_}; }

  // Views that are passed in lie in this buffer. `tile` starts at a tile's first element.
  PYPTO_INLINE Source read(const View& tile, int64_t row, int64_t col, int64_t rows, int64_t cols) {
    const View wanted = tile.part(row, col, rows, cols);
    const Hull hull = checked_hull(wanted);
    if (Write* write = newest_overlapping(hull)) {
      const View* source = std::get_if<View>(&write->value);
      if (source && write->target.is_placed_like(tile) && row + rows <= source->rows &&
          col + cols <= source->cols) {
        return {source->part(row, col, rows, cols), true};
      }
      if (!source && is_first_read_of_product(*write, wanted))
        return {compute(std::get<Product>(write->value)), false};
      materialize(hull);
    }
    elided_.check_read(wanted, hull);
    return {wanted, false};
  }

  // The fast path of `read`: the source of a deferred write to exactly this tile, or null.
  PYPTO_INLINE View* deferred_source(const Tile& tile) {
    Write* const write = find_deferred(tile);
    return write ? std::get_if<View>(&write->value) : nullptr;
  }
  // Extends this tile's deferred product along K by `next`. Returns false if `next` does not
  // continue it.
  bool extend_product(const Tile& tile, const Product& next);
  // This tile's deferred product, if this is its first read and `can_compute_in_place` holds.
  const Product* take_product(const Tile& tile, bool in_halves, DataType target);

  // Elides a copy from `source`, which lies in `origin`. Until either buffer changes,
  // `forwarded_source` sends readers of `target` to `source`.
  void forward(const View& target, const View& source, const Buffer& origin, bool* is_needed);
  PYPTO_INLINE const View* forwarded_source(const View& tile) const {
    const bool holds = forwarding_.changes == changes_ &&
                       forwarding_.origin_changes == forwarding_.origin->changes_;
    return holds && forwarding_.target.is_placed_like(tile) ? &forwarding_.source : nullptr;
  }

  // Call `prepare_write` before overwriting all of `target`, and `prepare_update` before an access
  // that needs the present bytes.
  PYPTO_INLINE void prepare_write(const View& target) {
    elided_.track_write(target, begin_overwrite(target));
  }
  void prepare_update(const View& target);
  void elide_write(const View& target, bool* is_needed);

  void assign(const Tile& tile, const View& target, const Source& source);
  // The product is deferred if it comes with a flag (see elided_stores.h), and else computed now.
  void assign(const Tile& tile, const View& target, Product product, bool* is_needed);

  void discard_deferred() {
    ++changes_;
    deferred_.clear();
    elided_.clear();
  }

 private:
  struct Write {
    Tile name;
    Hull hull;
    View target;
    std::variant<View, Product> value;
    bool* is_needed;  // a product's flag, in case its write is elided
    bool was_read = false;
    bool is_overlaid = false;  // by a later write
  };

  struct Forwarding {
    View target, source;
    const Buffer* origin = nullptr;
    int64_t changes = -1, origin_changes = -1;
  };

  PYPTO_INLINE Write* find_deferred(const Tile& tile) {
    for (Write& write : deferred_) {
      const Tile& name = write.name;
      if (name.address == tile.address && name.valid_rows == tile.valid_rows &&
          name.valid_cols == tile.valid_cols && name.type.rows == tile.type.rows &&
          name.type.cols == tile.type.cols && name.type.dtype == tile.type.dtype &&
          name.type.layout == tile.type.layout && name.type.compact == tile.type.compact &&
          !write.is_overlaid) {
        return &write;
      }
    }
    return nullptr;
  }

  PYPTO_INLINE Hull checked_hull(const View& view) const {
    const Hull hull = view.hull();
    if (hull.end - data_ > capacity_) {
      fail(FaultKind::OutOfBounds, kNoArgument,
           "this access ends at byte %ld of %s, which holds %ld", hull.end - data_, name_,
           capacity_);
    }
    return hull;
  }

  PYPTO_INLINE Write* newest_overlapping(Hull hull) {
    for (auto write = deferred_.rbegin(); write != deferred_.rend(); ++write) {
      if (write->hull.overlaps(hull)) return &*write;
    }
    return nullptr;
  }

  PYPTO_INLINE Hull begin_overwrite(const View& target) {
    ++changes_;
    const Hull hull = checked_hull(target);
    notify_dependent(hull);
    if (newest_overlapping(hull)) {
      drop_covered(target, hull);
      materialize(hull);
    }
    return hull;
  }

  PYPTO_INLINE void notify_dependent(Hull changing) {
    if (dependent_) dependent_->resolve_products_using(changing);
  }
  void resolve_products_using(Hull operands);

  static bool is_first_read_of_product(Write& write, const View& wanted);
  template <class Value>
  void defer(const Tile& name, const View& target, Value&& value, bool* is_needed);
  void drop_covered(const View& target, Hull hull);
  void materialize(Hull hull);

  const char* name_;
  int64_t capacity_;
  Storage storage_;
  char* data_;
  Buffer* dependent_;
  std::vector<Write> deferred_;  // oldest first
  ElidedStores elided_;
  Forwarding forwarding_;
  int64_t changes_ = 0;  // counts the events that end a forwarding
};

}  // namespace pypto
