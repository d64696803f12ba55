"""A process that has loaded a part keeps it, which hides a missing one from other tests."""

import pytest
import torch
from targets.host.tiles import S, tile

import pypto_ops.language as pl
from pypto_ops.targets.host.codegen import generate


def copies(x):
    with pl.section_vector():
        narrow, wide = tile(S.Vec, 0, dtype=pl.DT_FP16), tile(S.Vec, 1)
        pl.load(narrow, x, [0, 0])
        pl.cast(wide, narrow)
        pl.expands(narrow, 1.0)


def computes(x):
    with pl.section_vector():
        half, single = tile(S.Vec, 0, dtype=pl.DT_FP16), tile(S.Vec, 1)
        short, whole = tile(S.Vec, 2, dtype=pl.DT_INT16), tile(S.Vec, 3, dtype=pl.DT_INT32)
        pl.neg(half, half)
        pl.addc(single, single, single, single)
        pl.partadd(short, short, short)
        pl.add(whole, whole, 1)


def expands(x):
    with pl.section_vector():
        pl.col_expand_add(tile(S.Vec, 0), tile(S.Vec, 1), tile(S.Vec, 2, (1, 32), pl.DT_FP32))


def reduces(x):
    with pl.section_vector():
        pl.sum(tile(S.Vec, 0, (1, 32), pl.DT_FP32), tile(S.Vec, 1), tile(S.Vec, 2), dim=1)


def selects(x):
    with pl.section_vector():
        bits = tile(S.Vec, 0, dtype=pl.DT_UINT8)
        a = tile(S.Vec, 1)
        b = tile(S.Vec, 2, dtype=pl.DT_FP16)
        pl.gt(bits, a, 0.0)
        pl.select(b, bits, b, b, tile(S.Vec, 3, dtype=pl.DT_UINT8))


def stores_atomically(x):
    with pl.section_vector():
        pl.store(x, tile(S.Vec, 0, dtype=pl.DT_FP16), [0, 0], atomic=pl.AtomicType.AtomicAdd)


def multiplies(x):
    with pl.section_cube():
        sums = tile(S.Acc, 0)
        pl.matmul(sums, tile(S.Left, 1, dtype=pl.DT_BF16), tile(S.Right, 2, dtype=pl.DT_BF16))
        pl.store(x, sums, [0, 0])


def stores_through_a_relu(x):
    with pl.section_cube():
        pl.store(x, tile(S.Acc, 0), [0, 0], relu_pre_mode=pl.ReluPreMode.NormalRelu)


def moves_through_a_relu(x):
    mode, relu = pl.AccToVecMode.SingleModeVec0, pl.ReluPreMode.NormalRelu
    with pl.section_cube():
        sums = tile(S.Acc, 0)
        pl.move(tile(S.Vec, 1), sums, acc_to_vec_mode=mode, relu_pre_mode=relu)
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
        (multiplies, ["gemm-bf16"]),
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
