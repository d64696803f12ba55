"""Scalar code in a vector function that the 950's vector unit cannot run."""

import re

import pytest
import torch

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.language import vf

Row = pl.Tensor[[1, 256], pl.DT_FP32]


def kernel_of(function):
    @pl.jit
    def kernel(x: Row, size: pl.DT_INT64):
        ring = pl.make_tile_group(type=pl.TileType([1, 256], pl.DT_FP32), addrs=0, mutex_ids=[0])
        with pl.section_vector():
            tile = ring.current()
            pl.load(tile, x, [0, 0])
            function(tile, size)
            pl.store(x, tile, [0, 0])

    return kernel


def double(tile, offset):
    lanes = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    x = vf.load_align(tile, offset)
    vf.store_align(tile + offset, vf.add(x, x, lanes), lanes)


@pl.vector_function
def settled_beforehand(tile, size):
    double(tile, 0)
    for i in pl.range(0, size // 64):
        last = size % 3
        double(tile, (i + 1) // 2 * 64 + (64 if last > 0 else 0))


def test_what_does_not_change_is_worked_out_by_the_core_and_small_divisions_are_narrowed():
    source = pypto_ops.emit(kernel_of(settled_beforehand), torch.ones(1, 256), 0, target="ascend")
    scope = re.sub(r"//.*", "", source[source.index("__VEC_SCOPE__") : source.index("TSTORE")])
    assert "quotient<int32_t>" in scope
    assert not re.search(r"[?/%]|(quotient|modulo)<int64_t>", scope)


@pl.vector_function
def repeats(tile, size):
    offset = 0
    while offset < size:  # <-
        double(tile, offset)
        offset += 64


@pl.vector_function
def steps(tile, size):
    for offset in pl.range(0, 256, size):  # <-
        double(tile, offset)


@pl.vector_function
def chooses(tile, size):
    for i in pl.range(0, 2):
        double(tile, 0 if i > 0 else size)  # <-


@pl.vector_function
def divides(tile, size):
    for i in pl.range(0, 2):
        double(tile, (size + i) // 65 * 64)  # <-


@pytest.mark.parametrize(
    "function, rule",
    [(repeats, "`while`"), (steps, "step"), (chooses, "conditional"), (divides, "64-bit division")],
)
def test_the_rest_is_refused_for_the_chip_and_sim_warns(function, rule):
    kernel, x = kernel_of(function), torch.ones(1, 256)
    with pytest.raises(pypto_ops.CompileError, match=f"vector function has no {rule}") as caught:
        pypto_ops.emit(kernel, x, 64, target="ascend")
    assert caught.value.location.text.endswith("# <-")
    with pypto_ops.target("sim"), pytest.warns(pypto_ops.KernelWarning, match=rule):
        kernel(x, 64)
