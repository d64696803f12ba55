"""Tensors in torch_npu's private formats are converted or refused, and never misread."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import pypto_ops
import pypto_ops.language as pl

NZ = torch_npu.Format.FRACTAL_NZ


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_an_op_converts_a_weight_on_every_path(target):
    x, weight = torch.randn(5, 32, device="npu"), torch.randn(48, 32, device="npu")
    fractals, expected = torch_npu.npu_format_cast(weight, NZ), F.linear(x, weight)
    compiled = torch.compile(lambda x, weight: F.linear(x, weight) * 1.0, backend="pypto")
    with pypto_ops.target(target):
        for given in (weight, weight, weight, fractals, fractals, weight):
            torch.testing.assert_close(torch.ops.pypto.linear(x, given), expected)
            torch.testing.assert_close(torch.ops.pypto.matmul(x, given.t()), expected)
            torch.testing.assert_close(compiled(x, given), expected)


def copying(layout):
    Matrix = pl.Tensor[[16, 32], pl.DT_FP32, layout]

    @pl.jit
    def copy(x: Matrix, out: Matrix):
        with pl.section_vector():
            kind = pl.TileType([16, 32], pl.DT_FP32, layout=layout)
            tile = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
            pl.load(tile, x, [0, 0])
            pl.store(out, tile, [0, 0])

    return copy


def test_a_kernel_takes_fractals_only_where_it_declares_them():
    rows = torch.randn(16, 32, device="npu")
    x, out = (torch_npu.npu_format_cast(y, NZ) for y in (rows, torch.zeros_like(rows)))
    copying(pl.NZ)(x, out)
    assert torch.equal(out, rows)
    for name, args in (("x", (x, rows)), ("out", (rows, out))):
        with pytest.raises(pypto_ops.LaunchError, match=f"argument {name} is stored in .*NZ"):
            copying(pl.ND)(*args)
