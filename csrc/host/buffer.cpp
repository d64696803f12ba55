#include "host/buffer.h"

namespace pypto {
namespace {

constexpr std::size_t kMaxPending = 64;

bool overlap(const View& a, const View& b) { return a.begin() < b.end() && b.begin() < a.end(); }

bool covers(const View& outer, const View& inner) {
  if (outer.is_placed_like(inner)) return outer.rows >= inner.rows && outer.cols >= inner.cols;
  const bool is_dense =
      outer.end() - outer.begin() == outer.rows * outer.cols * size_of(outer.dtype);
  return is_dense && outer.begin() <= inner.begin() && inner.end() <= outer.end();
}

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

Source Buffer::read(const View& tile, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  const View wanted = tile.part(row, col, rows, cols);
  check(wanted);
  if (const Write* write = newest_overlapping(wanted)) {
    const View* source = std::get_if<View>(&write->value);
    if (source && write->target.is_placed_like(tile) && row + rows <= source->rows &&
        col + cols <= source->cols) {
      return {source->part(row, col, rows, cols), true};
    }
    settle(wanted);
  }
  return {wanted, false};
}

void Buffer::prepare_write(const View& target) {
  drop_covered(target);
  prepare_update(target);
}

void Buffer::prepare_update(const View& target) {
  check(target);
  settle(target);
}

void Buffer::assign(const View& target, const Source& source) {
  if (source.is_stable && source.view.dtype == target.dtype) return defer({target, source.view});
  prepare_write(target);
  copy(target, source.view);
}

void Buffer::assign(const View& target, Product product) {
  const View footprint = whole_fractals(target);
  if (product.accumulates && product.operands_are_stable) {
    Write* write = newest_overlapping(footprint);
    Product* first = write ? std::get_if<Product>(&write->value) : nullptr;
    if (first && write->target == footprint && extend(*first, product)) return;
  }
  if (product.accumulates) prepare_update(footprint);
  if (product.operands_are_stable) return defer({footprint, std::move(product)});
  prepare_write(footprint);
  multiply(target, product);
}

void Buffer::check(const View& view) const {
  if (view.end() - data_ > capacity_) {
    fail(FaultKind::OutOfBounds, kNoArgument, "this access ends at byte %ld of %s, which holds %ld",
         view.end() - data_, name_, capacity_);
  }
}

Buffer::Write* Buffer::newest_overlapping(const View& view) {
  for (auto write = pending_.rbegin(); write != pending_.rend(); ++write) {
    if (overlap(write->target, view)) return &*write;
  }
  return nullptr;
}

void Buffer::defer(Write write) {
  check(write.target);
  if (write.target.empty()) return;
  drop_covered(write.target);
  if (pending_.size() == kMaxPending) settle(View(pending_.front().target));
  pending_.push_back(std::move(write));
}

void Buffer::drop_covered(const View& target) {
  const auto is_covered = [&](const Write& write) { return covers(target, write.target); };
  pending_.erase(std::remove_if(pending_.begin(), pending_.end(), is_covered), pending_.end());
}

// Carries out the writes that overlap `view`, each after the older ones that overlap it.
void Buffer::settle(const View& view) {
  if (view.empty() || pending_.empty()) return;
  const char *begin = view.begin(), *end = view.end();
  std::vector<Write> due;
  for (auto write = pending_.end(); write != pending_.begin();) {
    --write;
    if (write->target.begin() >= end || write->target.end() <= begin) continue;
    begin = std::min<const char*>(begin, write->target.begin());
    end = std::max<const char*>(end, write->target.end());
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
