"""The online softmax in a kernel of its own, which has no cube core and none of attention's code."""

import math

import pytest
import torch
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, make_ring, make_scratch, take
from pypto_ops.kernels.common.online_softmax import (
    accumulate,
    exponentiate,
    finalize,
    find_block_max,
    make_softmax,
    normalize,
    reset,
    softmax_of,
    update_row_sum,
)

ROWS, COLS = 16, 32
Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]


@pl.jit()
def folded_softmax(
    x: Matrix, out: Matrix, logsumexp: Matrix, lowest: pl.DT_FP32, min_row_sum: pl.DT_FP32
):
    """V is a stack of identity matrices, so `P @ V` is P. Each block is accumulated one late."""
    with pl.section_vector():
        rows, steps = x.shape[0], x.shape[1] // COLS
        state = make_softmax(ROWS, 1)
        softmax = softmax_of(state, 0, 0)
        blocks, outputs = make_ring([ROWS, COLS], x.dtype), make_ring([ROWS, COLS], x.dtype)
        acc, scratch = make_scratch([ROWS, COLS]), make_scratch([ROWS, COLS])
        place = pl.make_tuple(shape=[rows, COLS])
        reset(softmax, rows, lowest)
        clear(acc, place.shape)
        for step in pl.range(0, steps + 1):
            scores = take(blocks, place)
            if step < steps:
                pl.load(scores, x, [0, step * COLS])
                find_block_max(softmax, scores, scratch, rows)
                current = softmax_of(state, 0, step)
                exponentiate(current, scores, rows)
                update_row_sum(current, scores, scratch, rows)
            if step > 0:
                accumulate(softmax_of(state, 0, step - 1), acc, blocks.previous(), rows)
        pl.store(logsumexp, finalize(softmax, rows, min_row_sum), [0, 0])
        result = take(outputs, place)
        normalize(softmax, result, acc, x.dtype, rows)
        pl.store(out, result, [0, 0])


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("min_row_sum, if_hidden", [(1.0, 0.0), (0.0, math.nan)])
def test_blocks_add_up_to_the_softmax_of_the_whole_row(target, min_row_sum, if_hidden):
    x = randn(11, 5 * COLS)
    x[0] += torch.arange(5 * COLS)  # every block raises the maximum
    x[1] -= 1000
    x[2, : 2 * COLS] = -math.inf
    x[3] = -math.inf
    out, logsumexp = poisoned(11, COLS), poisoned(1, 11)
    with pypto_ops.target(target):
        folded_softmax(x, out, logsumexp, torch.finfo(x.dtype).min, min_row_sum)

    expected = x.double().softmax(1).unflatten(1, (5, COLS)).sum(1), x.double().logsumexp(1)
    for result, exact in zip((out, logsumexp[0]), expected, strict=True):
        exact[3] = if_hidden
        torch.testing.assert_close(result, exact.float(), equal_nan=True)
