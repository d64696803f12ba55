"""When a launch is repeated, the engine records it and later plays it back. No kernel can tell."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import poisoned, randn
from targets.host.tiles import S, tile, whole

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.targets.host.toolchain import build_engine, host_compiler

Matrix = pl.Tensor[[pl.DYNAMIC, 32], pl.DT_FP32]


@pytest.fixture(autouse=True)
def on_cpu():
    with pypto_ops.target("cpu"):
        yield


def playbacks():
    return ctypes.CDLL(str(build_engine(host_compiler()))).pypto_playbacks()


def count_playbacks(body, atomic=pl.AtomicType.AtomicNone):
    """Compares four launches, each on new data, with what the simulator gives."""

    @pl.jit()
    def kernel(x: Matrix, y: Matrix, out: Matrix):
        with pl.section_vector():
            a, b = tile(S.Vec, 0), tile(S.Vec, 1)
            pl.load(a, x, [0, 0])
            pl.load(b, y, [0, 0])
            pl.store(out, body(a, b), [0, 0], atomic=atomic)

    before = playbacks()
    for _ in range(4):
        x, y, out, expected = randn(32, 32), randn(32, 32), torch.ones(32, 32), torch.ones(32, 32)
        kernel(x, y, out)
        with pypto_ops.target("sim"), pypto_ops.findings("off"):
            kernel(x, y, expected)
        assert torch.equal(out, expected)
    return playbacks() - before


def ops_by_themselves(a, b):
    """A reduction or a rearrangement parts each op from the next, so that none is in a loop."""
    c, scratch, counts = tile(S.Vec, 2), tile(S.Vec, 3), tile(S.Vec, 4, (1, 32), pl.DT_INT32)
    column, line = tile(S.Vec, 5, (32, 1), layout=pl.DN), tile(S.Vec, 6, (1, 32))
    bits = tile(S.Vec, 7, dtype=pl.DT_UINT8)
    pl.abs(a, a)
    pl.maximum(column, b, scratch, dim=0)
    pl.expand_sub(a, a, column, dim=0)
    pl.sum(line, b, scratch, dim=1)
    pl.col_expand_add(a, a, line)
    pl.transpose(c, a)
    pl.lt(bits, c, b)
    pl.transpose(a, b)
    pl.select(b, bits, c, 0.5, scratch)
    pl.fill_index(counts, 3)
    pl.cast(line, counts, mode=pl.RoundMode.CAST_RINT)
    pl.col_expand_mul(a, a, line)
    pl.transpose(c, a)
    pl.expands(a, 0.25)
    pl.cast(scratch, c, mode=pl.RoundMode.CAST_FLOOR)
    pl.add(a, a, scratch)
    pl.add(a, a, b)
    return a


def in_a_loop(a, b):
    pl.mul(a, a, 3.0)
    pl.exp(b, b)
    pl.add(a, a, b)
    return a


def steered_by_data(a, b):
    if pl.getval(a, 0) > pl.getval(b, 0):
        pl.neg(a, a)
    return a


def with_an_unlisted_op(a, b):
    pl.axpy(a, b, 2.0)
    return a


@pytest.mark.parametrize("body", [ops_by_themselves, in_a_loop])
def test_new_data_is_played(body):
    assert count_playbacks(body) == 2


@pytest.mark.parametrize("body", [steered_by_data, with_an_unlisted_op])
def test_other_kernels_run_as_ever(body):
    assert count_playbacks(body) == 0


def test_an_atomic_store_is_not_played():
    assert count_playbacks(in_a_loop, pl.AtomicType.AtomicAdd) == 0


@pl.jit()
def scale_rows(x: Matrix, out: Matrix, first: pl.DT_INT64, factor: pl.DT_FP32):
    with pl.section_vector():
        a = tile(S.Vec, 0, (1, 32))
        row = first + pl.get_block_idx()
        pl.load(a, x, [row, 0])
        pl.store(out, a, [row, 0])
        pl.mul(a, a, factor)
        pl.store(out, a, [row, 0])


def test_scalars_and_block_counts_tell_launches_apart():
    before = playbacks()
    for first, factor, blocks in [(0, 2.0, 3), (1, 2.0, 3), (0, 3.0, 3), (0, 2.0, 4)] * 3:
        x, out, expected = whole(5, 32), torch.zeros(5, 32), torch.zeros(5, 32)
        scale_rows[None, blocks](x, out, first, factor)
        expected[first : first + blocks] = factor * x[first : first + blocks]
        assert torch.equal(out, expected)
    assert playbacks() - before == 4


def test_arguments_that_share_memory_in_some_launches():
    for shift in [0, 0, 0, None, None, None, 2, 2, 2, 0, None, 2]:
        base = whole(4, 32)
        x = base[:2]
        out = torch.zeros(4, 32)[:2] if shift is None else base[shift : shift + 2]
        expected = 5 * x
        scale_rows[None, 2](x, out, 0, 5.0)
        assert torch.equal(out, expected), shift


def test_a_smaller_allocation_is_checked_again():
    @pl.jit()
    def kernel(x: pl.Ptr[pl.DT_FP32], out: Matrix):
        with pl.section_vector():
            a = tile(S.Vec, 0)
            pl.load(a, pl.make_tensor(x, [32, 32]), [0, 0])
            pl.store(out, a, [0, 0])

    for _ in range(3):
        kernel(randn(1024), poisoned(32, 32))
    for x in [randn(1000), randn(1024)[24:]] * 3:
        with pytest.raises(pypto_ops.LaunchError, match="outside its allocation"):
            kernel(x, poisoned(32, 32))


def make_product(has_bias):
    @pl.jit()
    def kernel(a: Matrix, b: Matrix, c: Matrix, out: Matrix):
        """out = a @ b + a @ c, and with a bias, the first row of c too."""
        first = tile(S.Mat, 0)
        second = tile(S.Mat, 1)
        third = tile(S.Mat, 2, (1, 32))
        left, right, sums = tile(S.Left, 3), tile(S.Right, 4), tile(S.Acc, 5)
        bias = pl.make_tile(pl.TileType([1, 32], pl.DT_FP32, S.Bias), addr=0)
        with pl.section_cube():
            pl.load(first, a, [0, 0])
            pl.move(left, first)
            pl.load(second, b, [0, 0])
            pl.move(right, second)
            if has_bias:
                pl.load(third, c, [0, 0])
                pl.move(bias, third)
                pl.matmul(sums, left, right, bias)
            else:
                pl.matmul(sums, left, right)
            pl.load(second, c, [0, 0])
            pl.move(right, second)
            pl.matmul_acc(sums, sums, left, right)
            pl.store(out, sums, [0, 0])

    return kernel


@pytest.mark.parametrize(("has_bias", "played"), [(False, 2), (True, 0)])
def test_products(has_bias, played):
    kernel, before = make_product(has_bias), playbacks()
    for _ in range(4):
        a, b, c, out = whole(32, 32), whole(32, 32), whole(32, 32), poisoned(32, 32)
        kernel(a, b, c, out)
        assert torch.equal(out, a @ (b + c) + has_bias * c[0])
    assert playbacks() - before == played


def test_threads_share_a_recording():
    def multiplies_rightly(_):
        a, b = whole(70, 90), whole(90, 300)
        return torch.equal(torch.ops.pypto.matmul(a, b), a @ b)

    before = playbacks()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(multiplies_rightly, range(100)))
    assert playbacks() > before


@pl.jit()
def repeat_row(x: Matrix, out: Matrix, tag: pl.DT_INT64):
    """`tag` only tells launches apart."""
    with pl.section_vector():
        a = tile(S.Vec, 0, (1, 32))
        pl.load(a, x, [0, 0])
        for row in pl.range(out.shape[0]):
            pl.store(out, a, [row, 0])


LARGE = 80_000  # rows, whose recording takes 12 MiB of the 64 that all recordings share
TAGS = itertools.count()


def is_played(tag, rows=1):
    x, out, before = randn(1, 32), poisoned(rows, 32), playbacks()
    repeat_row(x, out, tag)
    assert torch.equal(out, x.expand_as(out))
    return playbacks() > before


def record(tag, rows=1):
    assert [is_played(tag, rows) for _ in range(3)] == [False, False, True]


def test_new_recordings_evict_the_least_recently_used():
    hot, cold, *others = itertools.islice(TAGS, 10)
    record(hot), record(cold)
    for tag in others:
        record(tag, LARGE)
        assert is_played(hot)
    assert is_played(others[-2], LARGE)
    assert not is_played(others[0], LARGE)
    assert not is_played(cold)


def test_many_launches_that_never_repeat_evict_only_the_least_recently_used():
    hot, cold = itertools.islice(TAGS, 2)
    record(hot), record(cold)
    x, out = randn(1, 32), poisoned(1, 32)
    for _ in range(9):
        for tag in itertools.islice(TAGS, 1000):
            repeat_row(x, out, tag)
        assert is_played(hot)
    assert not is_played(cold)


def test_a_cycle_of_launches_that_does_not_fit_keeps_what_does():
    tags = list(itertools.islice(TAGS, 8))
    rounds = [[is_played(tag, LARGE) for tag in tags] for _ in range(4)]
    assert rounds[2] == rounds[3] == [True] * 6 + [False] * 2
