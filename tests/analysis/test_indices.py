import pytest
import torch
from mistakes import Matrix, vec
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl

READ_TENSOR, WRITE_TENSOR, READ_TILE = range(3)


@pl.jit()
def kernel(x: Matrix, out: Matrix, form: pl.DT_INT64, row: pl.DT_INT64, col: pl.DT_INT64):
    tile = vec(0, [0]).current()
    with pl.section_vector():
        pl.load(tile, x, [0, 0])
        if form == READ_TENSOR:
            out[0, 0] = x[row, col]
        elif form == WRITE_TENSOR:
            out[row, col] = 1.0
        else:
            out[0, 0] = tile[row, col]


@pytest.mark.parametrize("form", range(3))
def test_an_index_past_its_own_axis(form):
    x, out = randn(16, 64), poisoned(16, 64)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        kernel(x, out, form, 15, 63)
        # The last offset wraps round to zero.
        for row, col, axis in [(0, 70, 1), (0, 64, 1), (2, -1, 1), (1 << 58, 0, 0)]:
            message = (
                f"index {(row, col)[axis]} is outside axis {axis}, whose size is {x.size(axis)}"
            )
            with pytest.raises(pypto_ops.SanitizerError, match=message) as caught:
                kernel(x, out, form, row, col)
            assert caught.value.kind == "out-of-bounds"


def test_the_launch_goes_on_as_a_device_would():
    x, out = randn(16, 64), poisoned(16, 64)
    with pypto_ops.target("sim"), pypto_ops.findings("off"):
        kernel(x, out, READ_TENSOR, 0, 70)
    assert torch.equal(out[0, 0], x[1, 6])
