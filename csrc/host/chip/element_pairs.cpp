#include "host/chip/element_pairs.h"

#include "host/base/minifloat.h"
#include "host/base/step.h"

namespace pypto {
namespace {

thread_local Storage loose_codes;

int64_t halved(int64_t count) { return (count + 1) / 2; }

struct Part {
  Tile tile;
  int64_t rows, cols, row, col;
};

// A pair of scales is a 16-bit element, which makes ZZ the same as ZN, and NN the same as NZ.
Part in_pairs(Part part) {
  give_up_recording();
  Tile& tile = part.tile;
  const bool down = pairs_run_down(tile);
  if ((down ? part.row : part.col) % 2) {
    fail(FaultKind::Invalid, kNoArgument, "the offset [%ld, %ld] splits a pair of elements",
         part.row, part.col);
  }
  int64_t &size = down ? tile.type.rows : tile.type.cols,
          &valid = down ? tile.valid_rows : tile.valid_cols;
  for (int64_t* count :
       {&size, &valid, down ? &part.rows : &part.cols, down ? &part.row : &part.col})
    *count = halved(*count);
  if (!holds_scales(tile)) return part;
  if (tile.type.compact && tile.type.space != MemorySpace::Mat) size = valid;
  tile.type.compact = 0;
  tile.type.dtype = DataType::UINT16;
  tile.type.layout = down ? TensorLayout::NZ : TensorLayout::ZN;
  return part;
}

char* pair_at(const Pairs& pairs, int64_t row, int64_t col) {
  (pairs.run_down ? row : col) /= 2;
  return pairs.view.by_columns ? pairs.view.at(col, row) : pairs.view.at(row, col);
}

}  // namespace

Pairs read_pairs(const Core& core, const Tile& tile, int64_t rows, int64_t cols, int64_t row,
                 int64_t col) {
  const Part part = in_pairs({tile, rows, cols, row, col});
  return {core.read(part.tile, part.rows, part.cols, part.row, part.col).view,
          pairs_run_down(tile)};
}

Pairs write_pairs(const Core& core, const Tile& tile, int64_t rows, int64_t cols, int64_t row,
                  int64_t col) {
  const Part part = in_pairs({tile, rows, cols, row, col});
  return {core.write(part.tile, part.rows, part.cols, part.row, part.col), pairs_run_down(tile)};
}

View unpack(const Pairs& pairs, DataType dtype, int64_t rows, int64_t cols, Storage& storage) {
  const View codes{storage.reserve(rows * cols), dtype, rows, cols, cols};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const char* pair = pair_at(pairs, row, col);
      const int half = (pairs.run_down ? row : col) % 2;
      codes.data[row * cols + col] = is_4_bit(dtype) ? char(read_nibble(pair, half)) : pair[half];
    }
  }
  return codes;
}

void pack(const Pairs& pairs, const View& codes) {
  for (int64_t row = 0; row < codes.rows; ++row) {
    for (int64_t col = 0; col < codes.cols; ++col) {
      char* pair = pair_at(pairs, row, col);
      const int half = (pairs.run_down ? row : col) % 2;
      if (is_4_bit(codes.dtype)) {
        write_nibble(pair, half, *codes.at(row, col));
      } else {
        pair[half] = *codes.at(row, col);
      }
    }
  }
}

void copy_pairs(const Pairs& to, const Pairs& from, int64_t rows, int64_t cols) {
  if (to.run_down != from.run_down)
    return pack(to, unpack(from, from.view.dtype, rows, cols, loose_codes));
  View source = from.view;
  source.dtype = to.view.dtype;
  copy(to.view, source);
}

}  // namespace pypto
