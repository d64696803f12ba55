#include "host/buffer.h"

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
bool extend(Product& first, const Product& next) {
  const int64_t depth = first.left.cols, more = next.left.cols;
  if (first.left.part(0, depth, first.left.rows, more) == next.left &&
      first.right.part(depth, 0, more, first.right.cols) == next.right) {
    first.left.cols = first.right.rows = depth + more;
    return true;
  }
  return false;
}

}  // namespace

Buffer::Buffer(const char* name, int64_t capacity)
    : name_(name), capacity_(capacity), data_(storage_.reserve(capacity)) {}

template <class Value>
void Buffer::defer(const View& target, Value&& value) {
  const Hull hull = checked_hull(target);
  if (target.empty()) return;
  // The usual case: a tile is filled again, as it was last time.
  if (Write* newest = newest_overlapping(hull); newest && newest->target == target) {
    newest->value = std::forward<Value>(value);
    return;
  }
  drop_covered(target, hull);
  if (pending_.size() == kMaxPending) settle(pending_.front().hull);
  pending_.push_back({hull, target, std::forward<Value>(value)});
}

void Buffer::assign(const View& target, const Source& source) {
  if (source.is_stable && source.view.dtype == target.dtype) return defer(target, source.view);
  prepare_write(target);
  copy(target, source.view);
}

void Buffer::assign(const View& target, Product product) {
  const View footprint = whole_fractals(target);
  if (product.accumulates && product.operands_are_stable) {
    Write* write = newest_overlapping(checked_hull(footprint));
    Product* first = write ? std::get_if<Product>(&write->value) : nullptr;
    if (first && write->target == footprint && extend(*first, product)) return;
  }
  if (product.accumulates) prepare_update(footprint);
  if (product.operands_are_stable) return defer(footprint, std::move(product));
  prepare_write(footprint);
  multiply(target, product);
}

void Buffer::drop_covered(const View& target, Hull hull) {
  const bool is_dense = hull.end - hull.begin == target.rows * target.cols * size_of(target.dtype);
  const auto is_covered = [&](const Write& old) {
    if (old.hull.begin < hull.begin || old.hull.end > hull.end) return false;
    return is_dense || (target.is_placed_like(old.target) && target.rows >= old.target.rows &&
                        target.cols >= old.target.cols);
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
  for (auto write = due.rbegin(); write != due.rend(); ++write) {
    if (const Product* product = std::get_if<Product>(&write->value)) {
      multiply(write->target.part(0, 0, product->left.rows, product->right.cols), *product);
    } else {
      copy(write->target, std::get<View>(write->value));
    }
  }
}

}  // namespace pypto
