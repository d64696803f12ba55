"""Moves that the `cpu` target leaves out, or computes in place. A kernel must not be able to tell."""

import pytest
import torch
from support import poisoned
from targets.host.tiles import Matrix, S, tile, whole

import pypto_ops
import pypto_ops.language as pl


def make_relay(overwrites):
    @pl.jit()
    def kernel(x: Matrix, y: Matrix, out: Matrix):
        staged = tile(S.Mat, 0)
        with pl.section_vector():
            rows, fractals = tile(S.Vec, 1), tile(S.Vec, 2, layout=pl.NZ)
            if pl.get_subblock_idx() == 0:
                pl.load(rows, x, [0, 0])
                pl.add(rows, rows, 1.0)
                pl.move(fractals, rows)
                if overwrites == "the UB":
                    pl.neg(rows, rows)
                pl.insert(staged, fractals, [0, 0])
            pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
        with pl.section_cube():
            b, sums = tile(S.Mat, 1), tile(S.Acc, 4)
            left, right = tile(S.Left, 2), tile(S.Right, 3)
            pl.load(b, y, [0, 0])
            pl.move(right, b)
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
            pl.move(left, staged)
            if overwrites == "L1":
                pl.expands(staged, 0.0)
            if overwrites == "L0":
                pl.move(left, b)
            pl.matmul(sums, left, right)
            pl.store(out, sums, [0, 0])

    return kernel


@pytest.mark.parametrize("overwrites", ["nothing", "the UB", "L1", "L0"])
def test_a_move_keeps_what_its_source_held(overwrites):
    kernel = make_relay(overwrites)
    for _ in range(2):
        x, y, out = whole(32, 32), whole(32, 32), poisoned(32, 32)
        with pypto_ops.target("cpu"):
            kernel(x, y, out)
        assert torch.equal(out, (y if overwrites == "L0" else x + 1) @ y)


def multiply(x, y):
    a, b, sums = tile(S.Mat, 0), tile(S.Mat, 1), tile(S.Acc, 4, compact=1)
    left, right = tile(S.Left, 2, compact=1), tile(S.Right, 3, compact=1)
    pl.set_validshape(a, x.shape)
    pl.set_validshape(left, x.shape)
    pl.set_validshape(b, y.shape)
    pl.set_validshape(right, y.shape)
    pl.set_validshape(sums, [x.shape[0], y.shape[1]])
    pl.load(a, x, [0, 0])
    pl.load(b, y, [0, 0])
    pl.move(left, a)
    pl.move(right, b)
    pl.matmul(sums, left, right)
    return sums


@pl.jit()
def split_twice(x: Matrix, y: Matrix, out: Matrix):
    inboxes = tile(S.Vec, 5, (16, 32)), tile(S.Vec, 6, (16, 32))
    with pl.section_vector():
        pl.expands(inboxes[0], 7.0)
        pl.expands(inboxes[1], 7.0)
        pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=0)
    with pl.section_cube():
        sums = multiply(x, y)
        pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=0)
        pl.move(inboxes[0], sums, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
        pl.move(inboxes[1], sums, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
        pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=1)
    with pl.section_vector():
        pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
        pl.store(out, inboxes[0], [16 * pl.get_subblock_idx(), 0])
        pl.store(out, inboxes[1], [16 * pl.get_subblock_idx(), 32])


@pytest.mark.parametrize(("m", "n"), [(32, 32), (1, 16), (7, 32), (27, 16), (27, 21)])
def test_a_split_product_writes_its_valid_part_alone(m, n):
    x, y, out = whole(m, 24), whole(24, n), poisoned(32, 64)
    with pypto_ops.target("cpu"):
        split_twice(x, y, out)
    expected, half = torch.full((32, 32), 7.0), (m + 1) // 2
    expected[:half, :n], expected[16 : 16 + m - half, :n] = x[:half] @ y, x[half:] @ y
    assert torch.equal(out, expected.repeat(1, 2))


@pl.jit()
def store_twice(x: Matrix, y: Matrix, out: Matrix):
    with pl.section_cube():
        sums = multiply(x, y)
        pl.store(out, sums, [1, 3])
        pl.store(out, sums, [1, 37])


@pytest.mark.parametrize(("m", "n"), [(32, 32), (1, 16), (7, 32), (27, 16), (27, 21)])
def test_a_stored_product_writes_its_valid_part_alone(m, n):
    x, y, out = whole(m, 24), whole(24, n), torch.full((34, 71), 7.0)
    expected = out.clone()
    expected[1 : 1 + m, 3 : 3 + n] = expected[1 : 1 + m, 37 : 37 + n] = x @ y
    with pypto_ops.target("cpu"):
        store_twice(x, y, out)
    assert torch.equal(out, expected)


@pl.jit()
def store_from_every_block(x: Matrix, y: Matrix, out: Matrix):
    with pl.section_cube():
        a, b, sums = tile(S.Mat, 0), tile(S.Mat, 1), tile(S.Acc, 4, compact=1)
        left, right = tile(S.Left, 2), tile(S.Right, 3)
        for k in pl.range(0, x.shape[1], 32):
            pl.load(a, x, [0, k])
            pl.load(b, y, [k, 0])
            pl.move(left, a)
            pl.move(right, b)
            if k == 0:
                pl.matmul(sums, left, right)
            else:
                pl.matmul_acc(sums, sums, left, right)
        pl.store(out, sums, [0, 0])


def test_blocks_that_store_the_same_deep_product():
    x, y = whole(32, 8192), whole(8192, 32)
    expected = x @ y
    with pypto_ops.target("cpu"):
        for _ in range(200):
            store_from_every_block[None, 4](x, y, out := poisoned(32, 32))
            assert torch.equal(out, expected)


def wide_operands(x, w, y, rows):
    """`x` and `y` in L1, `w` there as a transposed weight, and the tiles that multiply them."""
    tall, square = (32, 64), (64, 64)
    a = tile(S.Mat, 4, tall)
    b = tile(S.Mat, 8, square)
    weight = tile(S.Mat, 12, square, layout=pl.ZN)
    left, right = tile(S.Left, 0, tall, compact=1), tile(S.Right, 1, square)
    first, second = tile(S.Acc, 16, tall, compact=1), tile(S.Acc, 20, tall, compact=1)
    pl.set_validshape(a, [rows, 64])
    pl.set_validshape(left, [rows, 64])
    pl.set_validshape(first, [rows, 64])
    pl.set_validshape(second, [rows, 64])
    pl.load(a, x, [0, 0])
    pl.load(b, y, [0, 0])
    pl.load(weight, w, [0, 0], order=[1, 0])
    return pl.make_tuple(
        a=a, b=b, weight=weight, left=left, right=right, first=first, second=second
    )


def multiply_into(sums, t, a, b):
    pl.move(t.left, a)
    pl.move(t.right, b)
    pl.matmul(sums, t.left, t.right)


@pl.jit()
def refill_under_a_product(x: Matrix, w: Matrix, y: Matrix, out: Matrix):
    with pl.section_cube():
        t, block = wide_operands(x, w, y, 32), tile(S.Mat, 2, (32, 64))
        multiply_into(t.first, t, t.a, t.b)
        pl.move(block, t.first)
        multiply_into(t.second, t, block, t.weight)
        multiply_into(t.first, t, t.a, t.weight)
        pl.move(block, t.first)
        pl.store(out, t.second, [0, 0])
        multiply_into(t.first, t, block, t.b)
        pl.store(out, t.first, [32, 0])


@pl.jit()
def accumulate_over_a_product(x: Matrix, w: Matrix, y: Matrix, out: Matrix):
    with pl.section_cube():
        t = wide_operands(x, w, y, 20)
        multiply_into(t.second, t, t.a, t.weight)
        pl.store(out, t.second, [0, 0])
        multiply_into(t.first, t, t.a, t.b)
        pl.matmul_acc(t.second, t.first, t.left, t.right)
        pl.store(out, t.second, [20, 0])


@pytest.mark.parametrize(
    ("kernel", "rows", "results"),
    [
        (refill_under_a_product, 32, lambda x, w, y: [x @ y @ w.T, x @ w.T @ y]),
        (accumulate_over_a_product, 20, lambda x, w, y: [x @ w.T, 2 * x @ y]),
    ],
    ids=["into L1", "into L0C"],
)
def test_a_product_on_its_way_survives_one_that_its_write_sets_off(kernel, rows, results):
    for _ in range(3):  # run, recorded and played back
        x, w, y, out = whole(rows, 64), whole(64, 64), whole(64, 64), poisoned(2 * rows, 64)
        with pypto_ops.target("cpu"):
            kernel(x, w, y, out)
        assert torch.equal(out, torch.cat(results(x, w, y)))
