"""Tile sizes and block counts that `torch.ops.pypto.linear` does not choose on a CPU."""

import pytest
import torch
from support import poisoned

import pypto_ops.language as pl
from pypto_ops.kernels.common import activations
from pypto_ops.kernels.products.linear import linear
from pypto_ops.kernels.tiling.gemm import GemmTiling


@pytest.mark.parametrize(("tile_m", "tile_n"), [(32, 64), (64, 32), (48, 128)])
@pytest.mark.parametrize("blocks", [1, 3, 28])
def test_small_tiles(tile_m, tile_n, blocks):
    m, k, n = 129, 1100, 131
    shapes = [(m, k), (n, k), (n,), (m, n)]
    x, weight, bias, residual = (torch.randint(-3, 4, shape).float() for shape in shapes)
    out = poisoned(m, n)
    key = {"TransA": 0, "TransB": 1, "Overlap": 0, "Split": 1}
    key |= {"HasBias": 1, "HasResidual": 1, "Activation": activations.RELU}
    tiling = GemmTiling(1, 1, m, n, k, tile_m, tile_n, k, [0, 0, k, 0, 0, k, 0, 0, 0, 0, 0, n])
    linear[None, blocks, key, {"a": pl.DT_FP32}](x, weight, bias, residual, out, tiling)
    assert torch.equal(out, (x @ weight.t() + bias).relu() + residual)
