"""The functions that library kernels and generated ones share."""

import pytest
import torch
import torch.nn.functional as F
from support import load_module

from pypto_ops.ir.nodes import Op, walk
from pypto_ops.kernels.common import functions
from pypto_ops.runtime.emit import Variant

KERNEL = """
import inspect

import pypto_ops.language as pl
from pypto_ops.kernels.common.functions import {name} as function

COUNT = len(inspect.signature(function).parameters)


@pl.jit
def kernel():
    kind = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32)
    tiles = pl.make_tile_group(type=kind, addrs=0, depth=4)
    mask = pl.make_tile(pl.TileType(shape=[8, 64], dtype=pl.DT_UINT8), addr=8192)
    with pl.section_vector():
        function(*[tiles[0], tiles[1], tiles[2], tiles[3], mask][:COUNT])
"""


@pytest.mark.parametrize("name", functions.VECTOR_OPS)
def test_the_table_of_costs_counts_each_functions_ops(name, tmp_path):
    kernel = load_module(tmp_path / f"just_{name}.py", KERNEL.format(name=name)).kernel
    (program,) = Variant(kernel[None, 1], ()).translate().programs
    assert sum(isinstance(x, Op) for x in walk(program.body)) == functions.VECTOR_OPS[name]


def test_gelu_is_not_finite_where_eagers_is_not():
    x = torch.tensor([[-torch.inf], [torch.nan], [-1e30], [1e30]])
    ours = torch.ops.pypto.linear(x, torch.ones(1, 1), None, "gelu")
    torch.testing.assert_close(ours, F.gelu(x.double()).float(), equal_nan=True)


def test_gelu_is_within_its_stated_error():
    x = torch.linspace(-9, 9, 20_001).unsqueeze(1)
    ours = torch.ops.pypto.linear(x, torch.ones(1, 1), None, "gelu").double()
    exact = F.gelu(x.double())
    # Rounding in fp32 adds a few units in the last place to the polynomial's own error.
    torch.testing.assert_close(ours, exact, atol=4e-8, rtol=2 * torch.finfo(torch.float32).eps)
