"""Scalar arithmetic and loop counters at the ends of their range."""

import itertools
import math

import pytest
import torch

import pypto_ops
import pypto_ops.language as pl

LOW, HIGH = -(1 << 63), (1 << 63) - 1
Results = pl.Tensor[[pl.DYNAMIC], pl.DT_INT64]
pytestmark = [
    pytest.mark.usefixtures("host_target"),
    pytest.mark.filterwarnings("ignore:.*towards zero"),
]


def count(out, at, start, stop, step):
    """It gives up in time, so that a counter that wraps fails its test and does not hang it."""
    trips = 0
    for _ in pl.range(start, stop, step):
        trips += 1
        if trips == 100:
            break
    out[at] = trips


def results(kernel, size, *args):
    kernel(out := torch.full([size], -111), *args)
    return out.tolist()


@pl.jit()
def loops(out: Results, start: pl.DT_INT64, stop: pl.DT_INT64, step: pl.DT_INT64):
    with pl.section_vector():
        count(out, 0, start, stop, step)
        count(out, 1, start, stop, 7)
        count(out, 2, stop, start, -7)
        count(out, 3, HIGH - 10, HIGH, 4)
        count(out, 4, 0, stop, 1 << 62)
        count(out, 5, stop, start, LOW)
        out[6] = stop - 1 in pl.range(start, stop, step)


def test_a_counter_stops_at_its_bound():
    for start, stop, step in [
        (HIGH - 10, HIGH, 3),
        (LOW, LOW + 10, 3),
        (1, HIGH, HIGH),
        (LOW, HIGH, 1 << 62),
        (LOW, HIGH, 7),
        (HIGH, LOW + 1, 2),
    ]:
        ranges = [(start, stop, step), (start, stop, 7), (stop, start, -7)]
        ranges += [(HIGH - 10, HIGH, 4), (0, stop, 1 << 62), (stop, start, LOW)]
        expected = [len(range(*bounds)[:100]) for bounds in ranges]
        expected.append(stop - 1 in range(start, stop, step))
        assert results(loops, 7, start, stop, step) == expected


@pl.jit()
def loops_to_a_float(out: Results, stop: pl.DT_FP32):
    with pl.section_vector():
        count(out, 0, 0, stop, 1)
        count(out, 1, 0, stop, -1)


def test_a_float_bound_beyond_the_integers():
    for stop in (2.5, 1e30, math.inf):
        trips = min(stop + 0.5, 100)
        assert results(loops_to_a_float, 2, stop) == [trips, 0]
        assert results(loops_to_a_float, 2, -stop) == [0, trips]
    assert results(loops_to_a_float, 2, math.nan) == [0, 0]
    assert results(loops_to_a_float, 2, 10**400) == [100, 0]


def test_a_constant_bound_beyond_the_integers():
    @pl.jit()
    def kernel(out: Results):
        with pl.section_vector():
            count(out, 0, 0, 1 << 63, 1)

    with pytest.raises(pypto_ops.CompileError, match="signed 64-bit integers"):
        results(kernel, 1)


def compute(out, at, a, b):
    values = (a + b, a - b, a * b, a // b, a % b, -a, abs(a), a // -1, a << b, a >> b)
    for i in pl.range(10):
        out[at + i] = values[i]


@pl.jit()
def arithmetic(out: Results, a: pl.DT_INT64, b: pl.DT_INT64, c: pl.DT_INT32, d: pl.DT_INT32):
    with pl.section_vector():
        compute(out, 0, a, b)
        compute(out, 10, c, d)


def wrapped(a, b, bits):
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    exact = [a + b, a - b, a * b, quotient, a - quotient * b, -a, abs(a), -a]
    exact += [a << b % bits, a >> b % bits]
    # A literal is 64 bits wide, and so is its result.
    halves = [1 << (63 if i == 7 else bits - 1) for i in range(10)]
    return [(x + half) % (2 * half) - half for x, half in zip(exact, halves, strict=True)]


def test_arithmetic_wraps():
    ends = [(LOW, -(1 << 31)), (HIGH, (1 << 31) - 1), (-1, -1), (64, 32)]
    for (a, c), (b, d) in itertools.product(ends, ends):
        assert results(arithmetic, 20, a, b, c, d) == wrapped(a, b, 64) + wrapped(c, d, 32)
    with pytest.raises(pypto_ops.LaunchError, match="division by zero"):
        results(arithmetic, 20, 1, 0, 1, 1)


@pl.vector_function
def fill(tile, stop):
    for _ in pl.range(65530, stop, 4):
        vf.store_align(tile, vf.full(1.0), vf.update_mask(64))


def test_a_short_counter_that_would_wrap_on_the_device():
    @pl.jit()
    def kernel(stop: pl.DT_INT64):
        with pl.section_vector():
            fill(pl.make_tile(pl.TileType([1, 64], pl.DT_FP32), addr=0), stop)

    with pypto_ops.target("sim"):
        kernel(65534)
        with pytest.raises(pypto_ops.LaunchError, match="last step of 4"):
            kernel(65535)
