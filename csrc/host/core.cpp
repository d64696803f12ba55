// Where tiles and tensors lie in memory, and the checks that keep accesses inside them.
#include "host/core.h"

#include <cstring>

namespace pypto {
namespace {

constexpr int64_t kBlockBytes = 32;
constexpr int64_t kFractalRows = 16;

// Sums of products of launch values must not wrap, or they could pass a bounds check.
using Wide = __int128;

void check_extent(const Tile& tile, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  if (row < 0 || col < 0 || row > tile.type.rows - rows || col > tile.type.cols - cols) {
    fail(FaultKind::OutOfBounds, kNoArgument,
         "[%ld, %ld] elements at [%ld, %ld] do not fit in a tile of shape [%ld, %ld]", rows, cols,
         row, col, tile.type.rows, tile.type.cols);
  }
}

}  // namespace

Buffer& Core::buffer(const Tile& tile) const {
  const MemorySpace space = tile.type.space;
  return space == MemorySpace::Vec ? block.ub[subblock] : block.cube[static_cast<int>(space) - 1];
}

View Core::view(const Tile& tile, int64_t rows, int64_t cols, int64_t row, int64_t col) const {
  check_extent(tile, row, col, rows, cols);
  return view(tile).part(row, col, rows, cols);
}

View Core::view(const Tile& tile) const {
  const TileType& type = tile.type;
  const bool by_columns = type.layout == TensorLayout::DN || type.layout == TensorLayout::ZN;
  View view{buffer(tile).at(tile.address),      type.dtype, tile.valid_rows, tile.valid_cols,
            by_columns ? type.rows : type.cols, by_columns};
  if (type.layout == TensorLayout::ND || type.layout == TensorLayout::DN) return view;

  int64_t pitch = by_columns ? type.cols : type.rows;
  if (type.compact) {
    const int64_t valid = by_columns ? tile.valid_cols : tile.valid_rows;
    pitch =
        std::min(round_up(std::max<int64_t>(valid, 1), kFractalRows), pitch) + (type.compact - 1);
  }
  const int64_t width =
      type.space == MemorySpace::Acc ? kFractal : kBlockBytes / size_of(type.dtype);
  view = View::paneled(view.data, type.dtype, view.lines(), view.length(), width, pitch);
  return by_columns ? view.transposed() : view;
}

Source Core::read(const Tile& tile, int64_t rows, int64_t cols, int64_t row, int64_t col) const {
  check_extent(tile, row, col, rows, cols);
  return buffer(tile).read(view(tile), row, col, rows, cols);
}

View Core::write(const Tile& tile, int64_t rows, int64_t cols) const {
  const View target = view(tile, rows, cols);
  buffer(tile).prepare_write(target);
  return target;
}

Source Core::window(const Tensor& tensor, Indices offsets, Indices order, int64_t rows,
                    int64_t cols) const {
  const int argument = tensor.pointer.argument;
  const int64_t rank = tensor.sizes.size(), size = size_of(tensor.dtype);
  const int64_t *sizes = tensor.sizes.begin(), *strides = tensor.strides.begin(),
                *at = offsets.begin();
  const int64_t row_axis = order.size() ? order.begin()[0] : rank - 2;
  const int64_t col_axis = order.size() ? order.begin()[1] : rank - 1;
  View view{nullptr, tensor.dtype, rows, cols, 0};
  if (view.empty()) return {view, false};
  if (row_axis < 0 && rows > 1) {
    fail(FaultKind::OutOfBounds, argument, "a 1-D tensor has one row, and the tile has %ld", rows);
  }

  Wide first = 0, last = 0;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t extent = axis == row_axis ? rows : axis == col_axis ? cols : 1;
    if (at[axis] < 0 || Wide(at[axis]) + extent > sizes[axis]) {
      fail(FaultKind::OutOfBounds, argument,
           "%ld elements at offset %ld do not fit in axis %ld, whose size is %ld", extent, at[axis],
           axis, sizes[axis]);
    }
    if (strides[axis] < 0 || strides[axis] >> 48) {
      fail(FaultKind::Invalid, argument, "the stride of axis %ld is %ld", axis, strides[axis]);
    }
    if (tensor.layout == TensorLayout::NZ && axis >= row_axis) continue;
    first += Wide(at[axis]) * strides[axis];
    last += Wide(at[axis] + extent - 1) * strides[axis];
  }

  if (tensor.layout == TensorLayout::NZ) {
    const int64_t width = kBlockBytes / size, pitch = sizes[row_axis];
    if ((at[row_axis] | rows | pitch) % kFractalRows ||
        (at[col_axis] | cols | sizes[col_axis]) % width) {
      fail(FaultKind::Invalid, argument,
           "an NZ tensor is accessed in whole %ld x %ld fractals, got [%ld, %ld] at [%ld, %ld] of "
           "[%ld, %ld]",
           kFractalRows, width, rows, cols, at[row_axis], at[col_axis], pitch, sizes[col_axis]);
    }
    first += Wide(at[col_axis]) * pitch + Wide(at[row_axis]) * width;
    last = first + Wide(cols - width) * pitch + rows * width - 1;
    view = View::paneled(nullptr, tensor.dtype, rows, cols, width, pitch);
  } else {
    view.by_columns = row_axis > col_axis;
    const int64_t outer = std::min(row_axis, col_axis), inner = std::max(row_axis, col_axis);
    if (strides[inner] != 1 && view.length() > 1) {
      fail(FaultKind::Invalid, argument,
           "a transfer needs stride 1 on its inner axis, and axis %ld has %ld", inner,
           strides[inner]);
    }
    view.line_stride = outer < 0 ? 0 : strides[outer];
  }
  view.data = locate(tensor.pointer, first * size, (last + 1) * size);
  return {view, launch.is_stable[argument]};
}

char* Core::element(const Tensor& tensor, int64_t offset) const {
  const int64_t size = size_of(tensor.dtype);
  return locate(tensor.pointer, Wide(offset) * size, (Wide(offset) + 1) * size);
}

char* Core::locate(Pointer pointer, Wide first_byte, Wide end_byte) const {
  if (pointer.argument == kNoArgument) {
    fail(FaultKind::Invalid, kNoArgument, "a tensor is used before it is assigned");
  }
  const Argument& argument = launch.arguments[pointer.argument];
  first_byte += pointer.offset;
  end_byte += pointer.offset;
  if (first_byte < argument.begin - argument.data || end_byte > argument.end - argument.data) {
    fail(FaultKind::OutOfBounds, pointer.argument,
         "bytes %.0Lf to %.0Lf are outside its allocation, which ends at byte %ld",
         static_cast<long double>(first_byte), static_cast<long double>(end_byte),
         argument.end - argument.data);
  }
  return argument.data + first_byte;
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

int64_t block_num(const Core& core) { return core.launch.block_count; }

int64_t subblock_idx(const Core& core) { return core.subblock; }

int64_t subblock_num(const Core& core) {
  return !core.is_cube && core.launch.kernel.cube ? kVectorCores : 1;
}

int64_t block_idx(const Core& core) {
  return core.block.index * subblock_num(core) + core.subblock;
}

}  // namespace pypto
