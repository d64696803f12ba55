"""Blocks that reach a product through `insert`. The `cpu` target holds them by rows, fills them from
the loop that makes them, and puts off their products. A kernel must not be able to tell.
"""

import pytest
import torch
from support import poisoned
from targets.host.tiles import Matrix, S, tile, whole

import pypto_ops
import pypto_ops.language as pl


def send_block(x, block, shift, inserted_rows):
    """Inserts `2 * x + shift`, or its first rows, and returns the fractals."""
    rows, fractals = tile(S.Vec, 1), tile(S.Vec, 2, layout=pl.NZ)
    pl.load(rows, x, [0, 0])
    pl.add(rows, rows, rows)
    pl.add(rows, rows, shift)
    pl.set_validshape(fractals, [32, 32])
    pl.move(fractals, rows)
    pl.set_validshape(fractals, [inserted_rows, 32])
    pl.insert(block, fractals, [0, 0])
    return fractals


def make_kernel(twist):
    @pl.jit()
    def kernel(x: Matrix, y: Matrix, out: Matrix):
        block = tile(S.Mat, 0, layout=pl.ZN if twist == "transposed" else pl.NZ)
        other = tile(S.Mat, 5)
        with pl.section_vector():
            if pl.get_subblock_idx() == 0:
                fractals = send_block(x, block, 1.0, 32)
                if twist == "fewer rows":
                    send_block(x, block, 3.0, 16)
                if twist == "fractals inserted again":
                    pl.expands(tile(S.Vec, 1), 0.0)
                    pl.insert(other, fractals, [0, 0])
            pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
            if pl.get_subblock_idx() == 0:
                send_block(x, block, 5.0, 32)
            pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=2)
        with pl.section_cube():
            b, sums = tile(S.Mat, 1), tile(S.Acc, 4)
            left, right = tile(S.Left, 2), tile(S.Right, 3)
            pl.load(b, y, [0, 0])
            pl.move(right, b)
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
            if twist == "alias":
                pl.move(left, tile(S.Mat, 0, layout=pl.ZN))
            elif twist == "fractals inserted again":
                pl.move(left, other)
            else:
                pl.move(left, block)
            pl.matmul(sums, left, right)
            if twist == "read twice":
                pl.store(out, sums, [32, 0])
            pl.system.set_cross_core(pipe=pl.PipeType.MTE1, event_id=1)
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=2)
            if twist == "accumulated":
                pl.move(left, block)
                pl.matmul_acc(sums, sums, left, right)
            pl.store(out, sums, [0, 0])

    return kernel


@pytest.mark.parametrize(
    "twist",
    [
        *("none", "transposed", "alias", "fewer rows", "fractals inserted again"),
        *("read twice", "accumulated"),
    ],
)
def test_a_product_sees_the_block_as_it_was_moved(twist):
    kernel = make_kernel(twist)
    for _ in range(3):  # run, recorded and played back
        x, y, out = whole(32, 32), whole(32, 32), poisoned(64, 32)
        with pypto_ops.target("cpu"):
            kernel(x, y, out)
        left = 2 * x + 1
        if twist == "fewer rows":
            left[:16] += 2
        if twist == "accumulated":
            left += 2 * x + 5
        assert torch.equal(out[:32], (left.T if twist in ("transposed", "alias") else left) @ y)
        assert twist != "read twice" or torch.equal(out[32:], out[:32])
    source = pypto_ops.emit(kernel, x, y, out, target="cpu")
    assert "open_insert" in source
    assert ("Placement::" in source) == (twist != "alias")
