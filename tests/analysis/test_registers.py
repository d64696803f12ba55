"""Mistakes in vector functions, each beside its mended twin. Findings must name the `# <-` lines."""

import inspect
import re

import pytest
import torch
from mistakes import Matrix, Twin, vec
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.analysis.costs import CYCLES_PER_MICROSECOND
from pypto_ops.language import vf

pytestmark = pytest.mark.filterwarnings("error::pypto_ops.KernelWarning")
CASES = {}


@pytest.fixture(autouse=True)
def simulated():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        yield


def kernel_around(function):
    @pl.jit
    def kernel(x: Matrix, out: Matrix, faulty: pl.DT_INT32):
        with pl.section_vector():
            source, result = vec(0, [0], (2, 96))[0], vec(0x1000, [1], (2, 96))[0]
            pl.load(source, x, [0, 0])
            pl.expands(result, 0.0)
            function(source, result, faulty)
            pl.store(out, result, [0, 0])

    return kernel


def case(kind, text, reference):
    """`reference` maps the 192 inputs to the first outputs."""

    def register(function):
        kernel = kernel_around(pl.vector_function(function))
        CASES[function.__name__] = (function, kernel, kind, text, reference)

    return register


@case("race", r"overtake.*VST_VLD", lambda x: 3 * x[:64])
def load_after_store(source, result, faulty):
    every = vf.create_mask()
    x = vf.load_align(source, 0)
    twice = vf.add(x, x, every)
    vf.store_align(result, twice, every)  # <-
    if faulty:
        vf.mem_bar(mode=pl.MemBarMode.VLD_VST)
    else:
        vf.mem_bar()
    again = vf.load_align(result, 0)  # <-
    vf.store_align(result, vf.add(again, x, every), every)


@case("race", r"overtake.*VST_VLD", lambda x: x[:64] + x[64:128] + x[128:])
def sum_kept_in_a_tile(source, result, faulty):
    every = vf.create_mask()
    for i in pl.range(3):
        total = vf.load_align(result, 0)  # <-
        x = vf.load_align(source, 64 * i)
        if faulty:
            x = vf.add(total, x, every)
            vf.store_align(result, x, every)  # <-
        else:  # accesses through one register stay in order
            total = vf.add(total, x, every)
            vf.store_align(result, total, every)


@case("race", r"overtake.*VST_VLD", lambda x: x[:64])
def neither_register_has_a_name(source, result, faulty):
    every = vf.create_mask()
    vf.store_align(result, vf.load_align(source, 0), every, 64)  # <-
    if not faulty:
        vf.mem_bar(mode=pl.MemBarMode.VV_ALL)
    vf.store_align(result, vf.load_align(result, 64), every)  # <-


@pl.vector_function
def copy_first_register(source, result, every):
    x = vf.load_align(source, 0)
    vf.store_align(result, x, every)


@case("race", r"overtake.*VST_VLD", lambda x: -x[:64])
def load_after_a_helper(source, result, faulty):
    every = vf.create_mask()
    copy_first_register(source, result, every)
    if faulty:
        other = vf.load_align(result, 0)  # <-
        x = other
    else:
        x = vf.load_align(result, 0)
    vf.store_align(result, vf.neg(x, every), every)


@case("out-of-bounds", r"byte 0x190 of UB.*multiple of 32", lambda x: x[100:164])
def misaligned_row(source, result, faulty):
    row = vf.load(source + 100)
    if faulty:
        row = vf.load_align(source, 100)  # <-
    vf.store_align(result, row, vf.create_mask())


@case("out-of-bounds", r"store at byte 0x1280 leaves tile", lambda x: x)
def store_past_the_last_row(source, result, faulty):
    for row in pl.range(2):
        for column in pl.range(0, 96, 64):
            lanes = vf.update_mask(96 - column * (1 - faulty))
            x = vf.load_align(source, [row, column])
            vf.store_align(result, x, lanes, [row, column])  # <-


@case("out-of-bounds", r"reach an output.*0x280 on, past tile", lambda x: x[160:].sum()[None])
def unmasked_tail(source, result, faulty):
    tail = vf.load_align(source, [1, 64])  # <-
    total = vf.reduce_sum(tail, vf.update_mask(64 if faulty else 32))
    vf.store_align(result, total, vf.create_mask(), dist=pl.StoreDist.FIRST_ELEMENT)


def launch(kernel, faulty):
    x, out = randn(2, 96), poisoned(2, 96)
    kernel(x, out, faulty)
    return x.flatten().double(), out.flatten()


def assert_names_marked_lines(error, function):
    lines, first = inspect.getsourcelines(function)
    marked = [first + i for i, line in enumerate(lines) if line.endswith("# <-\n")]
    assert marked
    for line in marked:
        assert f"test_registers.py:{line}:" in str(error), error


@pytest.mark.parametrize("name", CASES)
def test_mistake_is_named_and_its_twin_is_clean(name):
    function, kernel, kind, text, reference = CASES[name]
    # In turn, since a launch that repeats the one before gets its verdict.
    for _ in range(2):
        x, out = launch(kernel, faulty=0)
        expected = reference(x).float()
        torch.testing.assert_close(out[: len(expected)], expected)
        for _ in range(2):
            with pytest.raises(pypto_ops.SanitizerError, match=re.compile(text, re.S)) as caught:
                launch(kernel, faulty=1)
            assert caught.value.kind == kind
            assert_names_marked_lines(caught.value, function)


@pl.vector_function
def odd_lanes(source, result, faulty):
    halves = vf.load_align(source, 0, dtype=pl.DT_FP16)
    lanes = vf.create_mask(dtype=pl.DT_FP32 if faulty else pl.DT_FP16)  # <-
    odd = vf.astype(halves, lanes, dtype=pl.DT_FP32, layout=pl.CastLayout.ONE)  # <-
    vf.store_align(result, odd, lanes)


def test_widening_under_a_mask_of_the_wide_dtype():
    @pl.jit(tiling_key=Twin)
    def kernel(x: Matrix, out: Matrix):
        with pl.section_vector():
            source, result = vec(0, [0], (1, 64))[0], vec(0x1000, [1], (1, 64))[0]
            pl.load(source, x, [0, 0])
            odd_lanes(source, result, faulty)
            pl.store(out, result, [0, 0])

    x, out = randn(1, 128, dtype=torch.float16), poisoned(1, 64)
    kernel[None, 1, {"faulty": 0}](x.view(torch.float32), out)
    assert torch.equal(out, x[:, 1::2].float())
    with pytest.raises(pypto_ops.SanitizerError, match="selects no source lane") as caught:
        kernel[None, 1, {"faulty": 1}](x.view(torch.float32), out)
    assert caught.value.kind == "layout"
    assert_names_marked_lines(caught.value, odd_lanes)
    assert not out.any()


def test_a_call_costs_what_its_busiest_unit_does():
    @pl.vector_function
    def repeat(source, result, count):
        every = vf.create_mask()
        for _ in pl.range(count):
            x = vf.load_align(source, 0)
            vf.store_align(result, vf.exp(vf.neg(x, every), every), every)

    def cycles(count):
        with pypto_ops.profile() as profile:
            launch(kernel, count)
        return profile.launches[0].microseconds * CYCLES_PER_MICROSECOND

    kernel = kernel_around(repeat)
    assert cycles(1100) - cycles(100) == pytest.approx(1000 * 2)  # the negation hides behind exp
