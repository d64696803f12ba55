// One on-chip memory: bytes, and the writes to them that have been put off.
//
// Copying a tile through L1 and L0 would be wasted work on a CPU. So a write whose source cannot
// change during the launch is only noted. A reader that asks for the same tile is sent to that
// source, and any other access to those bytes first carries the write out. Either way a kernel sees
// what it would have seen had every write been immediate. A product is noted too if an operand
// lies in L1, which warns L0C before it changes.
#pragma once

#include <variant>
#include <vector>

#include "host/gemm.h"
#include "host/skipped.h"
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
  // The products noted in `reader` may have their operands here.
  Buffer(const char* name, int64_t capacity, Buffer* reader = nullptr);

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
      settle(hull);
    }
    skipped_.check_read(wanted, hull);
    return {wanted, false};
  }

  // The usual case, without the geometry: the source of a tile that was noted as it now stands.
  PYPTO_INLINE View* noted_source(const Tile& tile) {
    Write* const write = named(tile);
    return write ? std::get_if<View>(&write->value) : nullptr;
  }
  // Returns whether `next` merely lengthened, along K, the product noted for this tile.
  bool lengthen_product(const Tile& tile, const Product& next);
  // The product noted for this tile, if it `comes_by_rows` and this is its first read.
  const Product* take_product(const Tile& tile, bool in_halves, DataType target);

  // Skips a write that copies on-chip bytes. Until either memory changes, they stand in for it.
  void borrow(const View& target, const View& source, const Buffer& lender, bool* is_needed);
  PYPTO_INLINE const View* borrowed_source(const View& tile) const {
    const bool holds = loan_.changes == changes_ && loan_.lender_changes == loan_.lender->changes_;
    return holds && loan_.target.is_placed_like(tile) ? &loan_.source : nullptr;
  }

  // For a write of all of `target`, and for an access that needs what is there.
  PYPTO_INLINE void prepare_write(const View& target) {
    skipped_.note_write(target, clear_the_way(target));
  }
  void prepare_update(const View& target);
  void skip_write(const View& target, bool* is_needed);

  void assign(const Tile& tile, const View& target, const Source& source);
  void assign(const Tile& tile, const View& target, Product product);

  void discard_pending() {
    ++changes_;
    pending_.clear();
    skipped_.clear();
  }

 private:
  struct Write {
    Tile name;
    Hull hull;
    View target;
    std::variant<View, Product> value;
    bool was_read = false;
    bool is_overlaid = false;  // by a later write
  };

  struct Loan {
    View target, source;
    const Buffer* lender = nullptr;
    int64_t changes = -1, lender_changes = -1;
  };

  PYPTO_INLINE Write* named(const Tile& tile) {
    for (Write& write : pending_) {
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
    for (auto write = pending_.rbegin(); write != pending_.rend(); ++write) {
      if (write->hull.overlaps(hull)) return &*write;
    }
    return nullptr;
  }

  PYPTO_INLINE Hull clear_the_way(const View& target) {
    ++changes_;
    const Hull hull = checked_hull(target);
    warn_reader(hull);
    if (newest_overlapping(hull)) {
      drop_covered(target, hull);
      settle(hull);
    }
    return hull;
  }

  PYPTO_INLINE void warn_reader(Hull changing) {
    if (reader_) reader_->let_go_of(changing);
  }
  void let_go_of(Hull operands);

  static bool is_first_read_of_product(Write& write, const View& wanted);
  template <class Value>
  void defer(const Tile& name, const View& target, Value&& value);
  void drop_covered(const View& target, Hull hull);
  void settle(Hull hull);

  const char* name_;
  int64_t capacity_;
  Storage storage_;
  char* data_;
  Buffer* reader_;
  std::vector<Write> pending_;  // oldest first
  SkippedStores skipped_;
  Loan loan_;
  int64_t changes_ = 0;  // counts whatever could end a loan
};

}  // namespace pypto
