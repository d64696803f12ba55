// A core's identity and arguments, and its accesses to tiles.
#include "host/core.h"

#include <cstring>

namespace pypto {
namespace {

PYPTO_INLINE void check_extent(const Tile& tile, int64_t row, int64_t col, int64_t rows,
                               int64_t cols) {
  if (row < 0 || col < 0 || row > tile.type.rows - rows || col > tile.type.cols - cols) {
    fail(FaultKind::OutOfBounds, kNoArgument,
         "[%ld, %ld] elements at [%ld, %ld] do not fit in a tile of shape [%ld, %ld]", rows, cols,
         row, col, tile.type.rows, tile.type.cols);
  }
}

}  // namespace

PYPTO_INLINE Buffer& Core::buffer(const Tile& tile) const {
  const MemorySpace space = tile.type.space;
  if (space == MemorySpace::SSBuf) return block.ssbuf;
  return space == MemorySpace::Vec ? block.ub[subblock] : block.of_cube(space);
}

View Core::view(const Tile& tile, int64_t rows, int64_t cols, int64_t row, int64_t col) const {
  check_extent(tile, row, col, rows, cols);
  return whole_view(tile).part(row, col, rows, cols);
}

PYPTO_INLINE View Core::whole_view(const Tile& tile) const {
  const TileType& type = tile.type;
  const bool by_columns = (type.layout == TensorLayout::DN || type.layout == TensorLayout::ZN) !=
                          (type.placement == Placement::Across);
  View view{buffer(tile).at(tile.address),      type.dtype, tile.valid_rows, tile.valid_cols,
            by_columns ? type.rows : type.cols, by_columns};
  if (type.layout == TensorLayout::ND || type.layout == TensorLayout::DN ||
      type.placement != Placement::Declared) {
    return view;
  }

  int64_t pitch = by_columns ? type.cols : type.rows;
  if (type.compact) {
    const int64_t valid = by_columns ? tile.valid_cols : tile.valid_rows;
    pitch = std::min(round_up(std::max<int64_t>(valid, 1), kFractal), pitch) + (type.compact - 1);
  }
  const int64_t per_block = kBlockBytes >> __builtin_ctzll(size_of(type.dtype));
  const int64_t width = type.space == MemorySpace::Acc ? kFractal : per_block;
  view = View::paneled(view.data, type.dtype, view.lines(), view.length(), width, pitch);
  return by_columns ? view.transposed() : view;
}

int64_t Core::address_of(const Tile& tile, const View& part) const {
  return part.begin() - buffer(tile).at(0);
}

Source Core::read(const Tile& tile, int64_t rows, int64_t cols, int64_t row, int64_t col) const {
  check_extent(tile, row, col, rows, cols);
  const View* const noted = buffer(tile).noted_source(tile);
  if (noted && row + rows <= noted->rows && col + cols <= noted->cols)
    return {noted->part(row, col, rows, cols), true};
  const Source source = buffer(tile).read(whole_view(tile), row, col, rows, cols);
  note(Use::Read, tile, source.view);
  return source;
}

Source Core::read_borrowed(const Tile& tile, int64_t rows, int64_t cols) const {
  const View* const noted = buffer(tile).noted_source(tile);
  const View* const source = noted ? noted : buffer(tile).borrowed_source(whole_view(tile));
  if (!source || rows > source->rows || cols > source->cols) return read(tile, rows, cols);
  Source result{*source, noted != nullptr};
  result.view.rows = rows;
  result.view.cols = cols;
  return result;
}

const Product* Core::take_product(const Tile& tile, bool in_halves, DataType target) const {
  return buffer(tile).take_product(tile, in_halves, target);
}

bool Core::borrow(const Tile& tile, const View& source, const Tile& lender) const {
  if (!may_skip() || source.dtype != tile.type.dtype) return false;
  buffer(tile).borrow(view(tile, source.rows, source.cols), source, buffer(lender), flag_of_site());
  return true;
}

View Core::write(const Tile& tile, int64_t rows, int64_t cols, int64_t row, int64_t col) const {
  check_extent(tile, row, col, rows, cols);
  const View target = whole_view(tile).part(row, col, rows, cols);
  buffer(tile).prepare_write(target);
  note(Use::Write, tile, target);
  return target;
}

View Core::write_rounded(const Tile& tile, int64_t rows, int64_t cols, int64_t all_rows,
                         int64_t all_cols) const {
  if (!launch.trace) return write(tile, rows, cols);
  check_extent(tile, 0, 0, rows, cols);
  const View all =
      write(tile, std::min(all_rows, tile.type.rows), std::min(all_cols, tile.type.cols));
  launch.trace->spoil(all.part(0, cols, rows, all.cols - cols), buffer(tile).at(0));
  launch.trace->spoil(all.part(rows, 0, all.rows - rows, all.cols), buffer(tile).at(0));
  return all.part(0, 0, rows, cols);
}

void Core::skip_write(const Tile& tile, int64_t rows, int64_t cols, bool* is_needed) const {
  buffer(tile).skip_write(view(tile, rows, cols), is_needed);
}

void Core::assign(const Tile& tile, const Source& source, bool refills) const {
  View* const noted = source.is_stable ? buffer(tile).noted_source(tile) : nullptr;
  if (noted && noted->rows == source.view.rows && noted->cols == source.view.cols &&
      noted->dtype == source.view.dtype) {
    *noted = source.view;
    return;
  }
  const View target = view(tile, source.view.rows, source.view.cols);
  if (launch.trace) {
    buffer(tile).prepare_write(target);
    note(Use::Write, tile, target, refills);  // while the old bytes are there
  }
  buffer(tile).assign(tile, target, source);
}

void Core::assign(const Tile& tile, Product&& product) const {
  // L1 warns L0C before it changes, so a product can wait with an operand that it borrows there.
  const auto lasts = [&](const View& operand, bool is_stable) {
    return is_stable ||
           (may_skip() && block.of_cube(MemorySpace::Mat).hull().overlaps(operand.hull()));
  };
  if (lasts(product.left, product.left_is_stable) && lasts(product.right, product.right_is_stable))
    product.is_needed = flag_of_site();
  if (buffer(tile).lengthen_product(tile, product)) return;
  const View target = whole_view(tile);
  if (product.accumulates) note(Use::Read, tile, target);
  buffer(tile).assign(tile, target, std::move(product));
  note(Use::Write, tile, target);
}

char* Core::element(Use use, const Tile& tile, int64_t offset) const {
  checked_index(offset, tile.type.rows * tile.type.cols);
  const int64_t address = tile.address + offset * size_of(tile.type.dtype);
  const View target{buffer(tile).at(address), tile.type.dtype, 1, 1, 1};
  buffer(tile).prepare_update(target);
  note(use, tile, target);
  return target.data;
}

PYPTO_INLINE void Core::note(Use use, const Tile& tile, const View& view, bool refills) const {
  if (!launch.trace) return;
  const int owner = tile.type.space == MemorySpace::Vec ? 1 + subblock : 0;
  launch.trace->on_chip(use, tile, block.index * kCoresPerBlock + owner, view, buffer(tile).at(0),
                        refills);
}

void begin_op(Core& core, PipeType pipe, std::uint32_t mutexes, int64_t value) {
  const int64_t id = core.block.index * kCoresPerBlock + core.place();
  core.launch.trace->begin_op({core.program->site, id, mutexes, value}, static_cast<int64_t>(pipe));
}

void note_inexact_division(Core& core) {
  auto& sites = core.launch.trace->inexact_divisions;
  if (!std::count(sites.begin(), sites.end(), core.program->site))
    sites.push_back(core.program->site);
}

int64_t watched_index(Core& core, int64_t index, int64_t size, int axis) {
  if (index < 0 || index >= size)
    core.launch.trace->add_hazard({0, Hazard::StrayIndex, core.program->site, size, axis, index});
  return index;
}

int64_t integer_argument(const Core& core, int64_t cell) { return core.launch.scalars[cell]; }

float real_argument(const Core& core, int64_t cell) {
  double value;
  std::memcpy(&value, &core.launch.scalars[cell], sizeof(value));
  return static_cast<float>(value);
}

bool is_null(const Core& core, Pointer pointer) {
  return pointer.argument == kNoArgument || !core.launch.arguments[pointer.argument].data;
}

int64_t address_of(const Core& core, Pointer pointer) {
  const char* data =
      is_null(core, pointer) ? nullptr : core.launch.arguments[pointer.argument].data;
  return reinterpret_cast<std::intptr_t>(data) + pointer.offset;
}

void print_values(Core& core, std::initializer_list<Scalar> values) {
  if (core.launch.print && !core.launch.print(core.program->site, values.begin()))
    fail(FaultKind::Invalid, kNoArgument, "printing failed");
}

Scalar get_ctrl(Core& core) { return integer(core.control); }

void set_ctrl(Core& core, int64_t value) { core.control = value; }

void set_mm_layout_transform(Core& core, bool enabled) {
  constexpr int64_t kBit = int64_t{1} << 51;
  core.control = enabled ? core.control | kBit : core.control & ~kBit;
}

int64_t block_num(const Core& core) { return core.launch.block_count; }

int64_t subblock_idx(const Core& core) { return core.subblock; }

int64_t subblock_num(const Core& core) {
  return !core.is_cube && core.launch.kernel.cube ? kVectorCores : 1;
}

void set_vec_mask(Core& core, int64_t high, int64_t low) {
  core.vector_mask[0] = low;
  core.vector_mask[1] = high;
}

int64_t kept_bytes(const Core& core) { return core.stored_bytes + core.squeezed_bytes; }

int64_t block_idx(const Core& core) {
  return core.block.index * subblock_num(core) + core.subblock;
}

}  // namespace pypto
