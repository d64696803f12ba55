import torch
from expecttest import assert_expected_inline

import pypto_ops
import pypto_ops.language as pl


@pl.jit()
def scale(x: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32], factor: pl.DT_FP32):
    ring = pl.make_tile_group(type=pl.TileType([8, 64], pl.DT_FP32), addrs=0, mutex_ids=[4, 5])
    unused = x.shape[0] * 2  # noqa: F841
    with pl.section_vector():
        for row in pl.range(0, x.shape[0], 8):
            tile = ring.next()
            pl.load(tile, x, [row, 0])
            if factor != 1:
                pl.mul(tile, tile, factor)
            pl.store(x, tile, [row, 0])


def test_ir():
    assert_expected_inline(
        pypto_ops.emit(scale, torch.empty(8, 64), 2.0, target="ir"),
        """\
kernel scale
  param x_1: Ptr[DT_FP32]
  param x_shape_0_1: DT_INT64
  param factor_1: DT_FP32
vector:
  tiles ring_1: Vec [8, 64] DT_FP32 ND at 0x0 [4], 0x800 [5]
  ring_cursor_1 = 1
  for row_1 in range(0, x_shape_0_1, 8):
    ring_cursor_1 = ((ring_cursor_1 + 1) % 2)
    tile_1 = ring_1[ring_cursor_1]
    load(tile_1, ND(x_1, [x_shape_0_1, 64], [64, 1]), [row_1, 0]) on MTE2 locking tile_1
    if (factor_1 != 1.0):
      mul(tile_1, tile_1, factor_1) on V locking tile_1
    store(ND(x_1, [x_shape_0_1, 64], [64, 1]), tile_1, [row_1, 0]) on MTE3 locking tile_1
""",
    )


def test_cpu_source():
    assert_expected_inline(
        pypto_ops.emit(scale, torch.empty(8, 64), 2.0, target="cpu"),
        """\
#include "host/abi/kernel.h"

namespace pypto {
namespace {

struct VectorProgram final : Program {
  using Program::Program;

  const Pointer x_1 = {0, 0};
  const int64_t x_shape_0_1 = int64_t(integer_argument(core, 0));
  const float factor_1 = float(real_argument(core, 1));
  Tile ring_1[2] = {
    {{MemorySpace::Vec, DataType::FP32, TensorLayout::ND, TilePad::null, 0, 8, 64}, 0x0, 8, 64, 0x10, 0},
    {{MemorySpace::Vec, DataType::FP32, TensorLayout::ND, TilePad::null, 0, 8, 64}, 0x800, 8, 64, 0x20, 1},
  };
  int64_t ring_cursor_1{};
  int64_t row_1{};
  TileRef tile_1{};

  bool resume() override {
    ring_cursor_1 = 1;
    for (row_1 = 0; row_1 < x_shape_0_1; row_1 += 8) {
      tick();
      ring_cursor_1 = (ring_cursor_1 + 1) % 2;
      site = 0;
      tile_1 = slot(ring_1, ring_cursor_1);
      site = 1;
      load(core, tile_1, Tensor{x_1, DataType::FP32, TensorLayout::ND, {x_shape_0_1, 64}, {64, 1}}, {row_1, 0}, {});
      if (factor_1 != 1.0f) {
        site = 2;
        binary(core, op::mul, tile_1, tile_1, real(factor_1));
      }
      site = 3;
      store(core, Tensor{x_1, DataType::FP32, TensorLayout::ND, {x_shape_0_1, 64}, {64, 1}}, tile_1, {row_1, 0}, {}, {}, {}, AtomicType::AtomicNone, {});
    }
    return true;
  }
};

constexpr bool kRead[] = {true};
constexpr bool kWritten[] = {true};
bool is_needed[5];

}  // namespace

extern "C" const Kernel pypto_kernel = {nullptr, create<VectorProgram>, 1, 2, kRead, kWritten, false, true, true, is_needed};

}  // namespace pypto
""",
    )
