"""A process that has loaded a part keeps it, which hides a missing one from other tests."""

import pytest
import torch

import pypto_ops.language as pl
from pypto_ops.targets.host.codegen import generate

S = pl.MemorySpace


def tile(slot, dtype, space=S.Vec, rows=32):
    kind = pl.TileType([rows, 32], dtype, space)
    return pl.make_tile_group(type=kind, addrs=slot * 0x1000, mutex_ids=[slot]).current()


def copies(x):
    with pl.section_vector():
        narrow, wide = tile(0, pl.DT_FP16), tile(1, pl.DT_FP32)
        pl.load(narrow, x, [0, 0])
        pl.cast(wide, narrow)
        pl.expands(narrow, 1.0)


def computes(x):
    with pl.section_vector():
        half, single = tile(0, pl.DT_FP16), tile(1, pl.DT_FP32)
        short, whole = tile(2, pl.DT_INT16), tile(3, pl.DT_INT32)
        pl.neg(half, half)
        pl.addc(single, single, single, single)
        pl.partadd(short, short, short)
        pl.add(whole, whole, 1)


def expands(x):
    with pl.section_vector():
        pl.col_expand_add(tile(0, pl.DT_FP32), tile(1, pl.DT_FP32), tile(2, pl.DT_FP32, rows=1))


def reduces(x):
    with pl.section_vector():
        pl.sum(tile(0, pl.DT_FP32, rows=1), tile(1, pl.DT_FP32), tile(2, pl.DT_FP32), dim=1)


def selects(x):
    with pl.section_vector():
        bits, a, b = tile(0, pl.DT_UINT8), tile(1, pl.DT_FP32), tile(2, pl.DT_FP16)
        pl.gt(bits, a, 0.0)
        pl.select(b, bits, b, b, tile(3, pl.DT_UINT8))


def stores_atomically(x):
    with pl.section_vector():
        pl.store(x, tile(0, pl.DT_FP16), [0, 0], atomic=pl.AtomicType.AtomicAdd)


def multiplies(x):
    with pl.section_cube():
        sums = tile(0, pl.DT_FP32, S.Acc)
        pl.matmul(sums, tile(1, pl.DT_BF16, S.Left), tile(2, pl.DT_BF16, S.Right))
        pl.store(x, sums, [0, 0])


def stores_through_a_relu(x):
    with pl.section_cube():
        pl.store(x, tile(0, pl.DT_FP32, S.Acc), [0, 0], relu_pre_mode=pl.ReluPreMode.NormalRelu)


def moves_through_a_relu(x):
    mode, relu = pl.AccToVecMode.SingleModeVec0, pl.ReluPreMode.NormalRelu
    with pl.section_cube():
        sums = tile(0, pl.DT_FP32, S.Acc)
        pl.move(tile(1, pl.DT_FP32), sums, acc_to_vec_mode=mode, relu_pre_mode=relu)
    with pl.section_vector():
        pass


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (copies, []),
        (computes, [f"elementwise-{name}" for name in ("fp16", "fp32", "int16", "int32")]),
        (expands, ["elementwise-fp32"]),
        (reduces, ["elementwise-fp32"]),
        (selects, ["elementwise-fp16", "elementwise-fp32"]),
        (stores_atomically, ["elementwise-fp16"]),
        (multiplies, ["products-bf16"]),
        (stores_through_a_relu, ["elementwise-fp16"]),
        (moves_through_a_relu, ["elementwise-fp32"]),
    ],
)
def test_a_kernel_links_the_loops_of_the_dtypes_that_it_computes_in(body, expected):
    @pl.jit()
    def kernel(x: pl.Tensor[[32, 32], pl.DT_FP16]):
        body(x)

    code = generate(kernel[None, 1].translate(torch.zeros(32, 32).half()), traced=False)
    assert [part.name for part in code.parts] == ["engine", *expected]
