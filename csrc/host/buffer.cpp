#include "host/buffer.h"

#include <utility>

namespace pypto {
namespace {

constexpr std::size_t kMaxPending = 64;

View whole_fractals(View accumulator) {
  const int64_t pitch = accumulator.panel_stride / kFractal;
  accumulator.rows = std::min(round_up(accumulator.rows, kFractal), pitch);
  accumulator.cols = round_up(accumulator.cols, kFractal);
  return accumulator;
}

// Lengthens `first` along K if `next` multiplies what follows its operands in memory.
bool lengthen(Product& first, const Product& next) {
  const int64_t depth = first.left.cols, more = next.left.cols;
  if (first.left.part(0, depth, first.left.rows, more) == next.left &&
      first.right.part(depth, 0, more, first.right.cols) == next.right) {
    first.left.cols = first.right.rows = depth + more;
    return true;
  }
  return false;
}

}  // namespace

Buffer::Buffer(const char* name, int64_t capacity, Buffer* reader)
    : name_(name), capacity_(capacity), data_(storage_.reserve(capacity)), reader_(reader) {}

void Buffer::prepare_update(const View& target) {
  const Hull hull = checked_hull(target);
  ++changes_;
  warn_reader(hull);
  settle(hull);
  skipped_.check_read(target, hull);
}

void Buffer::skip_write(const View& target, bool* is_needed) {
  clear_the_way(target);
  if (!target.empty()) skipped_.skip(target, is_needed);
}

void Buffer::borrow(const View& target, const View& source, const Buffer& lender, bool* is_needed) {
  skip_write(target, is_needed);
  loan_ = {target, source, &lender, changes_, lender.changes_};
}

bool Buffer::lengthen_product(const Tile& tile, const Product& next) {
  Write* const write = named(tile);
  Product* const first = write ? std::get_if<Product>(&write->value) : nullptr;
  return first && next.accumulates && next.is_needed && lengthen(*first, next);
}

const Product* Buffer::take_product(const Tile& tile, bool in_halves, DataType target) {
  Write* const write = named(tile);
  const Product* const product = write ? std::get_if<Product>(&write->value) : nullptr;
  if (!product || !comes_by_rows(*product, in_halves, target)) return nullptr;
  return std::exchange(write->was_read, true) ? nullptr : product;
}

// Products that need these bytes are computed now. One that was read already is left out instead.
void Buffer::let_go_of(Hull operands) {
  for (std::size_t i = 0; i < pending_.size();) {
    const Write& write = pending_[i++];
    const Product* const product = std::get_if<Product>(&write.value);
    if (!product ||
        !(product->left.hull().overlaps(operands) || product->right.hull().overlaps(operands))) {
      continue;
    }
    const auto overlaps = [&](const Write& other) { return other.hull.overlaps(write.hull); };
    if (write.was_read && std::count_if(pending_.begin(), pending_.end(), overlaps) == 1) {
      skipped_.skip(write.target, product->is_needed);
      pending_.erase(pending_.begin() + i - 1);
    } else {
      settle(write.hull);
    }
    i = 0;
  }
}

// A product is usually read once, whole, and then it need not pass through the accumulator.
bool Buffer::is_first_read_of_product(Write& write, const View& wanted) {
  const Product& product = std::get<Product>(write.value);
  return !std::exchange(write.was_read, true) && !product.accumulates &&
         write.target.is_placed_like(wanted) && wanted.rows == product.left.rows &&
         wanted.cols == product.right.cols;
}

template <class Value>
void Buffer::defer(const Tile& name, const View& target, Value&& value) {
  const Hull hull = checked_hull(target);
  ++changes_;
  if (target.empty()) return;
  // The usual case: a tile is filled again, as it was last time.
  if (Write* newest = newest_overlapping(hull); newest && newest->target == target) {
    newest->name = name;
    newest->value = std::forward<Value>(value);
    newest->was_read = newest->is_overlaid = false;
    return;
  }
  drop_covered(target, hull);
  if (pending_.size() == kMaxPending) settle(pending_.front().hull);
  for (Write& old : pending_) old.is_overlaid |= old.hull.overlaps(hull);
  pending_.push_back({name, hull, target, std::forward<Value>(value)});
}

void Buffer::assign(const Tile& tile, const View& target, const Source& source) {
  if (source.is_stable && source.view.dtype == target.dtype)
    return defer(tile, target, source.view);
  prepare_write(target);
  copy(target, source.view);
}

void Buffer::assign(const Tile& tile, const View& target, Product product) {
  const View footprint = whole_fractals(target);
  if (product.accumulates) prepare_update(footprint);
  if (product.is_needed) return defer(tile, footprint, std::move(product));
  prepare_write(footprint);
  multiply(target, product);
}

void Buffer::drop_covered(const View& target, Hull hull) {
  const auto is_covered = [&](const Write& old) {
    return old.hull.overlaps(hull) && target.contains(old.target);
  };
  pending_.erase(std::remove_if(pending_.begin(), pending_.end(), is_covered), pending_.end());
}

// Carries out the writes that overlap `hull`, each after the older ones that overlap it.
void Buffer::settle(Hull hull) {
  std::vector<Write> due;
  for (auto write = pending_.end(); write != pending_.begin();) {
    if (!(--write)->hull.overlaps(hull)) continue;
    hull = {std::min(hull.begin, write->hull.begin), std::max(hull.end, write->hull.end)};
    due.push_back(std::move(*write));
    write = pending_.erase(write);
  }
  for (auto write = due.rbegin(); write != due.rend(); ++write, ++changes_) {
    if (const Product* product = std::get_if<Product>(&write->value)) {
      multiply(write->target.part(0, 0, product->left.rows, product->right.cols), *product);
    } else {
      warn_reader(write->hull);
      copy(write->target, std::get<View>(write->value));
    }
    skipped_.note_write(write->target, write->hull);
  }
}

}  // namespace pypto
