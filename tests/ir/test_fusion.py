import re

import pytest
import torch
from catalog.random_kernels import random_kernel
from support import poisoned, randn

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.ir import nodes as n
from pypto_ops.ir.fusion import fuse_vector_ops
from pypto_ops.ir.vf.calls import instructions_of
from pypto_ops.runtime import simulation
from pypto_ops.runtime.emit import rehearsal

Matrix = pl.Tensor[[pl.DYNAMIC, 256], pl.DT_FP32]
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]


@pytest.fixture
def judged_when_fused(monkeypatch):
    """The sanitizer then checks what the pass wrote, and not the kernel's own ops."""
    build = simulation.SimTarget.build
    monkeypatch.setattr(
        simulation.SimTarget,
        "build",
        lambda self, kernel, timeout: build(self, fuse_vector_ops(kernel), timeout),
    )
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_gives_the_same_bits_when_fused(
    seed, tmp_path, monkeypatch, request, recwarn
):
    def results():
        kernel, launches = random_kernel(seed, tmp_path)
        with pypto_ops.findings("warn"), pypto_ops.profile() as profile:
            for args in launches:
                kernel(*args)
        spans = (span for launch in profile.launches for span in launch.spans)
        return [args[1] for args in launches], any(isinstance(x.op, n.VectorCall) for x in spans)

    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")
    expected, was_fused = results()
    assert not was_fused
    request.getfixturevalue("judged_when_fused")
    fused, was_fused = results()
    assert was_fused
    # A random kernel has findings of other kinds, such as for values that it never reads.
    assert not [x for x in recwarn if re.search("(race|out-of-bounds) in kernel", str(x.message))]
    torch.testing.assert_close(fused, expected, rtol=0, atol=0, equal_nan=True)


def make_softmax(has_mutex=True):
    @pl.jit()
    def softmax(x: Matrix, out: Matrix):
        kind = pl.TileType([16, 256], pl.DT_FP32, valid_shape=[-1, -1])
        outputs = pl.make_tile_group(type=kind, depth=2)
        source = (
            pl.make_tile_group(type=kind, depth=1).current() if has_mutex else pl.make_tile(kind)
        )
        scaled = pl.make_tile(kind)
        scratch = pl.make_tile(kind)
        column = pl.make_tile(pl.TileType([16, 1], pl.DT_FP32, layout=pl.DN))
        with pl.section_vector():
            for row in pl.range(0, x.shape[0], 16):
                shape = [pl.min(16, x.shape[0] - row), 256]
                result = outputs.next()
                pl.set_validshape(source, shape)
                pl.set_validshape(scaled, shape)
                pl.set_validshape(result, shape)
                pl.load(source, x, [row, 0])
                pl.maximum(column, source, scratch, dim=0)
                pl.expand_sub(scaled, source, column, dim=0)
                pl.exp(result, scaled)
                pl.sum(column, result, scratch, dim=0)
                pl.expand_div(result, result, column, dim=0)
                pl.store(out, result, [row, 0])

    return softmax


def test_a_softmax_becomes_one_function_that_stores_no_temporary():
    with rehearsal("ascend") as variants:
        make_softmax()(randn(20, 256), poisoned(20, 256))
    (program,) = fuse_vector_ops(variants[0].translate()).programs
    (call,) = (x for x in n.walk(program.body) if isinstance(x, n.Op) and x.pipe.name == "V")
    assert call.fused_ops == 5
    assert len(call.tiles) == 3  # the source, the result and the column
    loops = [x for x in n.walk(call.body) if isinstance(x, n.For)]
    assert not any(
        x.outputs[0].is_mask for y in loops for x in instructions_of(y.body) if x.outputs
    )


@pytest.mark.parametrize(("target", "sign"), [("ascend", "__VEC_SCOPE__"), ("sim", "vf::Call")])
def test_emit_shows_it_and_a_setting_turns_it_off(target, sign, monkeypatch):
    args = make_softmax(), randn(20, 256), poisoned(20, 256)
    assert sign in pypto_ops.emit(*args, target=target)
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")
    assert sign not in pypto_ops.emit(*args, target=target)
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "off")
    with pytest.raises(pypto_ops.LaunchError, match="can be 0 or 1"):
        pypto_ops.emit(*args, target=target)


def test_the_profile_times_the_fused_form(monkeypatch):
    def busy():
        with pypto_ops.profile() as profile:
            kernel(x, out := poisoned(70, 256))
        torch.testing.assert_close(out, x.softmax(-1))
        return profile.launches[0].utilization["vector V"] * profile.microseconds, str(profile)

    kernel, x = make_softmax(), randn(70, 256)
    fused, table = busy()
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")
    assert fused < 0.6 * busy()[0]
    assert "5 fused ops from test_fusion.py" in table


def test_a_finding_names_the_op_that_was_written():
    with pytest.raises(pypto_ops.SanitizerError, match="race") as caught, pypto_ops.target("sim"):
        make_softmax(has_mutex=False)(randn(40, 256), poisoned(40, 256))
    assert "pl.expand_sub(scaled, source" in str(caught.value)


def test_an_op_that_waits_for_a_store_still_does(judged_when_fused):
    @pl.jit()
    def kernel(x: Matrix, out: Matrix):
        tiles = pl.make_tile_group(type=pl.TileType([16, 256], pl.DT_FP32), depth=2)
        a, b = tiles[0], tiles[1]
        with pl.section_vector():
            pl.load(a, x, [0, 0])
            pl.neg(a, a)
            pl.exp(a, a)
            pl.store(out, a, [0, 0])
            pl.abs(b, a)  # which alone orders that store before this load
            pl.load(b, out, [0, 0])
            pl.store(out, b, [16, 0])

    with pypto_ops.target("sim"):
        kernel(x := randn(16, 256), out := poisoned(32, 256))
    torch.testing.assert_close(out, (-x).exp().repeat(2, 1))


def test_a_hash_in_int32_is_one_function_and_wraps(judged_when_fused):
    Words = pl.Tensor[[16, 72], pl.DT_INT32]

    @pl.jit()
    def kernel(x: Words, out: Words, key: pl.DT_INT32):
        tiles = pl.make_tile_group(type=pl.TileType([16, 72], pl.DT_INT32), depth=3)
        a, b, c = tiles[0], tiles[1], tiles[2]
        with pl.section_vector():
            pl.load(a, x, [0, 0])
            pl.expands(b, key)
            pl.add(b, b, a)
            pl.shr(c, b, 13)
            pl.xor(b, b, c, a)
            pl.mul(b, b, 0x735A2D97)
            pl.shl(c, a, 5)
            pl.or_(c, c, 3)
            pl.and_(b, b, c)
            pl.store(out, b, [0, 0])

    x = torch.randint(-(2**31), 2**31, (16, 72), dtype=torch.int32)
    with pypto_ops.profile() as profile:
        kernel(x, out := poisoned(16, 72, dtype=torch.int32), 2**31 - 5)
    y = x + (2**31 - 5)
    assert torch.equal(out, (y ^ y >> 13) * 0x735A2D97 & (x << 5 | 3))
    assert "8 fused ops" in str(profile)


@pytest.mark.parametrize(("step", "is_fused"), [(64, True), (60, False)])
def test_only_a_slice_that_is_sure_to_be_aligned_is_fused(step, is_fused):
    @pl.jit()
    def kernel(x: Matrix, out: Matrix):
        tile = pl.make_tile_group(type=pl.TileType([16, 256], pl.DT_FP32), depth=1).current()
        with pl.section_vector():
            pl.load(tile, x, [0, 0])
            for col in pl.range(0, 256, step):
                part = tile[0:16, col : col + step]
                pl.abs(part, part)
                pl.sqrt(part, part)
            pl.store(out, tile, [0, 0])

    with pypto_ops.profile() as profile:
        kernel(x := randn(16, 256), out := poisoned(16, 256))
    torch.testing.assert_close(out, x.abs().sqrt())
    assert ("fused ops" in str(profile)) == is_fused
