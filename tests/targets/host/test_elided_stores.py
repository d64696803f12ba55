"""Loops leave out stores that nothing reads. A kernel must not be able to tell."""

import ctypes

import pytest
import torch
from support import poisoned, randn
from targets.host.tiles import S, tile

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.targets.host.toolchain import build_engine, host_compiler

Matrix = pl.Tensor[[8, 64], pl.DT_FP32]
SHAPE = (8, 64)


def leave_a_square(a, b, x):
    pl.load(a, x, [0, 0])
    pl.mul(b, a, a)
    pl.add(a, b, 1.0)


def make_kernel(ending):
    @pl.jit()
    def kernel(x: Matrix, out: Matrix):
        a, b = tile(S.Vec, 0, SHAPE), tile(S.Vec, 1, SHAPE)
        with pl.section_vector():
            leave_a_square(a, b, x)
            ending(a, b, out)

    return kernel


def read_later(a, b, out):
    pl.system.bar_all()
    pl.store(out, b, [0, 0])


def read_through_an_alias(a, b, out):
    pl.store(out, tile(S.Vec, 1, SHAPE), [0, 0])


def read_around_a_smaller_write(a, b, out):
    pl.set_validshape(b, [3, 64])
    pl.mul(b, a, 1.0)
    pl.sub(b, b, 1.0)
    pl.set_validshape(b, [8, 64])
    pl.store(out, b, [0, 0])


def read_by_element(a, b, out):
    pl.system.bar_all()
    for i in pl.range(8 * 64):
        pl.setval(out, i, pl.getval(b, i))


def read_as_a_mask_in_a_later_run(a, b, out):
    mask = tile(S.Vec, 2, SHAPE, pl.DT_UINT8)
    pl.gt(mask, a, 0.0)
    pl.select(a, mask, b, -1.0, tile(S.Vec, 3, SHAPE))
    pl.system.bar_all()
    pl.select(b, mask, a, -1.0, tile(S.Vec, 3, SHAPE))
    pl.store(out, b, [0, 0])


ENDINGS = [read_later, read_through_an_alias, read_around_a_smaller_write, read_by_element]


@pytest.mark.parametrize("ending", [*ENDINGS, read_as_a_mask_in_a_later_run])
def test_a_store_that_is_read_after_all(ending):
    kernel = make_kernel(ending)
    for _ in range(2):
        x, out = torch.randint(-9, 9, (8, 64)).float(), poisoned(8, 64)
        with pypto_ops.target("cpu"):
            kernel(x, out)
        assert torch.equal(out, x * x)


def test_a_kernel_that_adds_to_memory_runs_once():
    def add_twice(a, b, out):
        pl.store(out, a, [0, 0], atomic=pl.AtomicType.AtomicAdd)
        pl.store(out, b, [0, 0], atomic=pl.AtomicType.AtomicAdd)

    x, out = torch.randint(-9, 9, (8, 64)).float(), torch.zeros(8, 64)
    with pypto_ops.target("cpu"):
        make_kernel(add_twice)(x, out)
    assert torch.equal(out, 2 * x * x + 1)


def test_a_kernel_whose_output_is_its_input_runs_once():
    def store_both(a, b, out):
        pl.store(out, a, [0, 0])
        read_later(a, b, out)

    x = torch.randint(-9, 9, (8, 64)).float()
    expected = x * x
    with pypto_ops.target("cpu"):
        make_kernel(store_both)(x, x)
    assert torch.equal(x, expected)


def test_a_block_restarts_only_until_it_has_learned():
    # The engine learns for the whole process, so no other test may build this kernel.
    def read_and_negate(a, b, out):
        pl.system.bar_all()
        pl.neg(a, b)
        pl.store(out, a, [0, 0])

    restarts = ctypes.CDLL(str(build_engine(host_compiler()))).pypto_restarts
    kernel, counts = make_kernel(read_and_negate), []
    for _ in range(3):
        x, out, before = randn(8, 64), poisoned(8, 64), restarts()
        with pypto_ops.target("cpu"):
            kernel(x, out)
        assert torch.equal(out, -x * x)
        counts.append(restarts() - before)
    assert counts == [1, 0, 0]
