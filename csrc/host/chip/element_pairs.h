// Elements that memory holds in pairs: the 4-bit types, in a byte, and MX scales, in two bytes.
//
// The rest of the engine sees only whole pairs. Here they are taken apart into *codes*, one to a
// byte, and put together again.
#pragma once

#include "host/chip/core.h"

namespace pypto {

inline bool holds_scales(const Tile& tile) { return tile.type.layout >= TensorLayout::ZZ; }
inline bool holds_pairs(const Tile& tile) {
  return is_4_bit(tile.type.dtype) || holds_scales(tile);
}

// Whether the two elements of a pair are in one column, and not in one row.
inline bool pairs_run_down(const Tile& tile) {
  const TensorLayout layout = tile.type.layout;
  return layout == TensorLayout::DN || layout == TensorLayout::ZN || layout == TensorLayout::NN;
}

struct Pairs {
  View view;
  bool run_down;
};

// These access a part of a tile, whose offset and extent count elements and not pairs.
Pairs read_pairs(const Core& core, const Tile& tile, int64_t rows, int64_t cols, int64_t row = 0,
                 int64_t col = 0);
Pairs write_pairs(const Core& core, const Tile& tile, int64_t rows, int64_t cols, int64_t row = 0,
                  int64_t col = 0);

// The codes are row-major.
View unpack(const Pairs& pairs, DataType dtype, int64_t rows, int64_t cols, Storage& storage);
void pack(const Pairs& pairs, const View& codes);

inline View read_codes(const Core& core, const Tile& tile, int64_t rows, int64_t cols,
                       Storage& storage) {
  return unpack(read_pairs(core, tile, rows, cols), tile.type.dtype, rows, cols, storage);
}

void copy_pairs(const Pairs& to, const Pairs& from, int64_t rows, int64_t cols);

}  // namespace pypto
