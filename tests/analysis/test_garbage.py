"""Garbage that decides something need not show as NaN. Each kernel is clean once it loads."""

import pytest
import torch
from mistakes import Matrix, vec
from support import poisoned, randn, tile

import pypto_ops
import pypto_ops.language as pl


@pytest.fixture(autouse=True)
def simulated():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        yield


@pl.jit()
def threshold(x: Matrix, out: Matrix, form: pl.DT_INT64, loads: pl.DT_BOOL):
    values, other, third = (
        tile(0, [16, 64], pl.DT_FP32),
        tile(1, [16, 64], pl.DT_FP32),
        tile(2, [16, 64], pl.DT_FP32),
    )
    result, bits = tile(3, [16, 64], pl.DT_FP32), tile(4, [16, 32], pl.DT_UINT8)
    with pl.section_vector():
        pl.load(values, x, [0, 0])
        if loads:
            pl.load(other, x, [0, 0])
            pl.load(third, x, [0, 0])
        pl.set_validshape(bits, [16, 8])
        if form == 0:
            pl.gt(bits, values, other)
        elif form == 1:
            pl.lt(bits, values, other)
        elif form == 2:
            pl.eq(bits, other, 0.0)
        else:
            pl.gt(bits, other, third)
        pl.select(result, bits, values, 0.0, vec(0x5000, []).current())
        pl.store(out, result, [0, 0])


@pytest.mark.parametrize("form", range(4))
def test_a_comparison(form):
    x, out = randn(16, 64), poisoned(16, 64)
    with pytest.raises(pypto_ops.SanitizerError, match="of other that nothing wrote") as caught:
        threshold(x, out, form, False)
    assert caught.value.kind == "uninitialized"
    threshold(x, out, form, True)
    assert not out.any()


@pl.jit()
def pick(x: Matrix, out: Matrix, form: pl.DT_INT64, fills: pl.DT_BOOL):
    indices = tile(0, [1, 8], pl.DT_UINT32)
    with pl.section_vector():
        if fills:
            indices[0, 0] = 3
        index = indices[0, 0]
        if form == 1:
            index = pl.min(index, pl.const(7, pl.DT_UINT32))
        out[0, 0] = x[0, index]


@pytest.mark.parametrize("form", range(2))
def test_an_index(form):
    x, out = randn(1, 8), poisoned(1, 1)
    with pytest.raises(pypto_ops.SanitizerError, match="of indices that nothing wrote") as caught:
        pick(x, out, form, False)
    assert caught.value.kind == "uninitialized"
    pick(x, out, form, True)
    assert torch.equal(out, x[:, 3:4])
