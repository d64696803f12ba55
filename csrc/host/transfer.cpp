// load, store and move, and the ops on a tile's description or its single elements.
#include <mutex>

#include "host/core.h"
#include "host/elements.h"
#include "host/vector.h"

namespace pypto {
namespace {

std::mutex atomic_stores;
thread_local Storage staging;

View staged_like(const View& view, DataType dtype) {
  return {staging.reserve(view.rows * view.cols * size_of(dtype)), dtype, view.rows, view.cols,
          view.cols};
}

void fill_from(Core& core, const Tile& tile, Source& source, bool refills) {
  const TensorLayout layout = tile.type.layout;
  // Ops walk an ND or DN tile line by line, so what stands in for one must lie as it would.
  if (layout == TensorLayout::ND || layout == TensorLayout::DN) {
    source.is_stable &=
        source.view.is_unbroken() && source.view.by_columns == (layout == TensorLayout::DN);
  }
  core.assign(tile, source, refills);
}

// The last step of a store or a move out of L0C.
void deliver(const View& to, const View& from, ReluPreMode relu, AtomicType atomic) {
  if (relu == ReluPreMode::NoRelu && atomic == AtomicType::AtomicNone) return copy(to, from);
  const View staged = staged_like(to, to.dtype);
  copy(staged, from);
  if (relu == ReluPreMode::NormalRelu) apply(op::relu, staged, staged);
  if (atomic == AtomicType::AtomicNone) return copy(to, staged);

  const std::lock_guard<std::mutex> lock(atomic_stores);
  for (int64_t col = 0, run = 0; col < to.cols; col += run) {
    run = to.run(col);
    View target = to.part(0, col, to.rows, run);
    target = {target.begin(), to.dtype, to.rows, run, to.line_stride};
    apply(op::add, target, target, staged.part(0, col, to.rows, run));
  }
}

void move_to_vector_cores(Core& core, const Tile& dst, const Tile& src, int64_t row, int64_t col,
                          int64_t rows, int64_t cols, AccToVecMode mode, ReluPreMode relu) {
  const View source = core.read(src, rows, cols, row, col).view;
  const auto send = [&](int which, const View& part) {
    deliver(core.vector(which).write(dst, part.rows, part.cols), part, relu,
            AtomicType::AtomicNone);
  };
  if (mode == AccToVecMode::DualModeSplitM) {
    const int64_t half = round_up(rows, 2) / 2;
    send(0, source.part(0, 0, half, cols));
    send(1, source.part(half, 0, rows - half, cols));
  } else if (mode == AccToVecMode::DualModeSplitN) {
    const int64_t half = std::min(round_up(cols, 32) / 2, cols);
    send(0, source.part(0, 0, rows, half));
    send(1, source.part(0, half, rows, cols - half));
  } else {
    send(mode == AccToVecMode::SingleModeVec1, source);
  }
}

}  // namespace

void load(Core& core, TileRef dst, const Tensor& src, Indices offsets, Indices order) {
  Source source = core.window(Use::Read, src, offsets, order, *dst);
  source.view.dtype = dst->type.dtype;  // a load copies bits
  fill_from(core, *dst, source, !dst->is_slice);
}

void store(Core& core, const Tensor& dst, TileRef src, Indices offsets, ReluPreMode relu, Operand,
           Indices order, AtomicType atomic, STPhase) {
  const Use use = atomic == AtomicType::AtomicAdd ? Use::Atomic : Use::Write;
  const View target = core.window(use, dst, offsets, order, *src).view;
  if (target.empty()) return;
  View source = core.read(*src, target.rows, target.cols).view;
  if (src->type.space == MemorySpace::Vec) source.dtype = target.dtype;
  deliver(target, source, relu, atomic);
}

void move(Core& core, TileRef dst, TileRef src, Indices offset, AccToVecMode mode, ReluPreMode relu,
          Operand, STPhase) {
  const TileType &to = dst->type, &from = src->type;
  const bool has_offset = offset.size() != 0;
  const int64_t row = has_offset ? offset.begin()[0] : 0, col = has_offset ? offset.begin()[1] : 0;
  const bool inserts = has_offset && to.rows >= from.rows && to.cols >= from.cols &&
                       to.rows + to.cols > from.rows + from.cols;
  // What leaves L0C or the UB is measured by its source, and what enters L0 by its destination.
  const Tile& measure = inserts || (!has_offset && from.space != MemorySpace::Mat) ? *src : *dst;
  int64_t rows = measure.valid_rows, cols = measure.valid_cols;

  if (from.space == MemorySpace::Acc) {
    if (has_offset && mode == AccToVecMode::DualModeSplitM) rows *= 2;
    if (has_offset && mode == AccToVecMode::DualModeSplitN) cols *= 2;
    return move_to_vector_cores(core, *dst, *src, row, col, rows, cols, mode, relu);
  }
  if (inserts) return insert(core, dst, src, offset);
  if (!has_offset && to.space == MemorySpace::Vec) {
    rows = std::min(rows, dst->valid_rows);
    cols = std::min(cols, dst->valid_cols);
  }
  Source source = core.read(*src, rows, cols, row, col);
  fill_from(core, *dst, source, false);
}

void insert(Core& core, TileRef dst, TileRef src, Indices offset) {
  const View source = core.read(*src, src->valid_rows, src->valid_cols).view;
  Tile outer = *dst;
  const bool is_fractal =
      src->type.layout == TensorLayout::NZ || src->type.layout == TensorLayout::ZN;
  if (is_fractal && outer.type.space == MemorySpace::Mat && outer.type.layout != src->type.layout) {
    // Fractals are not converted, so the destination is addressed as its own transpose.
    outer.type.layout = src->type.layout;
    std::swap(outer.type.rows, outer.type.cols);
    std::swap(outer.valid_rows, outer.valid_cols);
  }
  copy(core.write(outer, source.rows, source.cols, offset.begin()[0], offset.begin()[1]), source);
}

void set_validshape(Core& core, TileRef tile, Indices shape) {
  const int64_t rows = shape.begin()[0], cols = shape.begin()[1];
  if (rows < 0 || cols < 0 || rows > tile->type.rows || cols > tile->type.cols) {
    fail(FaultKind::OutOfBounds, kNoArgument,
         "the valid shape [%ld, %ld] is outside the shape [%ld, %ld]", rows, cols, tile->type.rows,
         tile->type.cols);
  }
  tile->valid_rows = rows;
  tile->valid_cols = cols;
  tile->shape_site = core.program->site;
}

void subview(Core& core, TileRef view, TileRef tile, Indices start, Indices stop) {
  const Tile parent = *tile;
  const int64_t row = start.begin()[0], col = start.begin()[1];
  const View origin = core.view(parent, 0, 0, row, col);
  *view = parent;
  view->is_slice = true;
  view->address = core.address_of(parent, origin);
  view->shape_site = core.program->site;
  view->valid_rows = std::max(row, std::min(stop.begin()[0], parent.valid_rows)) - row;
  view->valid_cols = std::max(col, std::min(stop.begin()[1], parent.valid_cols)) - col;
}

Scalar getval(Core& core, const Tensor& tensor, int64_t offset) {
  return read_element(core.element(Use::Read, tensor, offset), tensor.dtype);
}

Scalar getval(Core& core, TileRef tile, int64_t offset) {
  return read_element(core.element(Use::Read, *tile, offset), tile->type.dtype);
}

void setval(Core& core, const Tensor& tensor, int64_t offset, Scalar value) {
  write_element(core.element(Use::Write, tensor, offset), tensor.dtype, value);
}

void setval(Core& core, TileRef tile, int64_t offset, Scalar value) {
  write_element(core.element(Use::Write, *tile, offset), tile->type.dtype, value);
}

}  // namespace pypto
