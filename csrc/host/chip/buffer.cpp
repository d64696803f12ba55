#include "host/chip/buffer.h"

#include <utility>

namespace pypto {
namespace {

constexpr std::size_t kMaxDeferred = 64;

View whole_fractals(View accumulator) {
  const int64_t pitch = accumulator.panel_stride / kFractal;
  accumulator.rows = std::min(round_up(accumulator.rows, kFractal), pitch);
  accumulator.cols = round_up(accumulator.cols, kFractal);
  return accumulator;
}

// Extends `first` along K if the operands of `next` directly follow its own in memory.
bool extend_along_k(Product& first, const Product& next) {
  const int64_t depth = first.left.cols, more = next.left.cols;
  if (first.left.part(0, depth, first.left.rows, more) == next.left &&
      first.right.part(depth, 0, more, first.right.cols) == next.right) {
    first.left.cols = first.right.rows = depth + more;
    return true;
  }
  return false;
}

}  // namespace

Buffer::Buffer(const char* name, int64_t capacity, Buffer* dependent)
    : name_(name), capacity_(capacity), data_(storage_.reserve(capacity)), dependent_(dependent) {}

void Buffer::prepare_update(const View& target) {
  const Hull hull = checked_hull(target);
  ++changes_;
  notify_dependent(hull);
  materialize(hull);
  elided_.check_read(target, hull);
}

void Buffer::elide_write(const View& target, bool* is_needed) {
  begin_overwrite(target);
  if (!target.empty()) elided_.elide(target, is_needed);
}

void Buffer::forward(const View& target, const View& source, const Buffer& origin,
                     bool* is_needed) {
  elide_write(target, is_needed);
  forwarding_ = {target, source, &origin, changes_, origin.changes_};
}

bool Buffer::extend_product(const Tile& tile, const Product& next) {
  Write* const write = find_deferred(tile);
  Product* const first = write ? std::get_if<Product>(&write->value) : nullptr;
  return first && next.accumulates && extend_along_k(*first, next);
}

const Product* Buffer::take_product(const Tile& tile, bool in_halves, DataType target) {
  Write* const write = find_deferred(tile);
  const Product* const product = write ? std::get_if<Product>(&write->value) : nullptr;
  if (!product || !can_compute_in_place(*product, in_halves, target)) return nullptr;
  return std::exchange(write->was_read, true) ? nullptr : product;
}

// Computes each deferred product that has an operand in `operands`, since those bytes are about to
// change. A product that has been read already is probably dead, so its write is elided instead.
void Buffer::resolve_products_using(Hull operands) {
  for (std::size_t i = 0; i < deferred_.size();) {
    const Write& write = deferred_[i++];
    const Product* const product = std::get_if<Product>(&write.value);
    if (!product ||
        !(product->left.hull().overlaps(operands) || product->right.hull().overlaps(operands))) {
      continue;
    }
    const auto overlaps = [&](const Write& other) { return other.hull.overlaps(write.hull); };
    if (write.was_read && std::count_if(deferred_.begin(), deferred_.end(), overlaps) == 1) {
      elided_.elide(write.target, write.is_needed);
      deferred_.erase(deferred_.begin() + i - 1);
    } else {
      materialize(write.hull);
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
void Buffer::defer(const Tile& name, const View& target, Value&& value, bool* is_needed) {
  const Hull hull = checked_hull(target);
  ++changes_;
  if (target.empty()) return;
  // Usually a tile is refilled with the same extent as last time, so its entry can be reused.
  if (Write* newest = newest_overlapping(hull); newest && newest->target == target) {
    newest->name = name;
    newest->value = std::forward<Value>(value);
    newest->is_needed = is_needed;
    newest->was_read = newest->is_overlaid = false;
    return;
  }
  drop_covered(target, hull);
  if (deferred_.size() == kMaxDeferred) materialize(deferred_.front().hull);
  for (Write& old : deferred_) old.is_overlaid |= old.hull.overlaps(hull);
  deferred_.push_back({name, hull, target, std::forward<Value>(value), is_needed});
}

void Buffer::assign(const Tile& tile, const View& target, const Source& source) {
  if (source.is_stable && source.view.dtype == target.dtype)
    return defer(tile, target, source.view, nullptr);
  prepare_write(target);
  copy(target, source.view);
}

void Buffer::assign(const Tile& tile, const View& target, Product product, bool* is_needed) {
  const View footprint = whole_fractals(target);
  if (product.accumulates) prepare_update(footprint);
  if (is_needed) return defer(tile, footprint, std::move(product), is_needed);
  prepare_write(footprint);
  multiply(target, product);
}

void Buffer::drop_covered(const View& target, Hull hull) {
  const auto is_covered = [&](const Write& old) {
    return old.hull.overlaps(hull) && target.contains(old.target);
  };
  deferred_.erase(std::remove_if(deferred_.begin(), deferred_.end(), is_covered), deferred_.end());
}

// Carries out the deferred writes that overlap `hull`, each after the older ones that overlap it.
void Buffer::materialize(Hull hull) {
  std::vector<Write> due;
  for (auto write = deferred_.end(); write != deferred_.begin();) {
    if (!(--write)->hull.overlaps(hull)) continue;
    hull = {std::min(hull.begin, write->hull.begin), std::max(hull.end, write->hull.end)};
    due.push_back(std::move(*write));
    write = deferred_.erase(write);
  }
  for (auto write = due.rbegin(); write != due.rend(); ++write, ++changes_) {
    if (const Product* product = std::get_if<Product>(&write->value)) {
      multiply(write->target.part(0, 0, product->left.rows, product->right.cols), *product);
    } else {
      notify_dependent(write->hull);
      copy(write->target, std::get<View>(write->value));
    }
    elided_.track_write(write->target, write->hull);
  }
}

}  // namespace pypto
