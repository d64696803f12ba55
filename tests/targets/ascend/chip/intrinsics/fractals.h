// The layout of L0A, L0B and L0C, and the unit flags that order the cube with fixpipe.
#pragma once

#include "core.h"

namespace chip {

// The index of an element in an NZ matrix whose columns of fractals are `height` rows apart.
constexpr int64_t nz_index(int64_t row, int64_t col, int64_t height, int64_t width) {
  return (col / width * height + row) * width + col % width;
}

// The page on UnitFlag. A product waits for its fractals to be clear, and fixpipe for them to be
// set. With a unit flag of 3, each then turns them over.
inline void pass_unit_flags(pipe_t pipe, int unit_flag, int64_t address, int64_t m, int64_t n,
                            int64_t height) {
  if (unit_flag == 0) return;
  require_range("a unit flag", unit_flag, 2, 3);
  Block& block = core->block;
  for (int64_t col = 0; col < n; col += 16) {
    for (int64_t row = 0; row < m; row += 16) {
      const int64_t fractal = (address + 4 * nz_index(row, col, height, 16)) / 1024;
      require_range("a fractal of L0C", fractal, 0, block.unit_flags.size() - 1);
      REQUIRE(block.unit_flags[fractal] == (pipe == PIPE_FIX),
              "pipe %s would wait for ever for a unit flag of L0C", name_of(pipe));
      if (unit_flag == 3) block.unit_flags[fractal].flip();
    }
  }
  acquire(pipe, block.unit_clocks[pipe != PIPE_FIX]);
  if (unit_flag == 3) block.unit_clocks[pipe == PIPE_FIX] = after(pipe);
}

}  // namespace chip
