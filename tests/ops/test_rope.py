import pytest
import torch
from op_checks import (
    REPEATS,
    check_gradients,
    check_npu_peers,
    check_vmap_of_shapes,
    opcheck_with_private_ops,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
rope = torch.ops.pypto.rope


reference = OPS["rope"].eager


def check(*args):
    """The tables are random, so that they differ within each pair."""
    for interleaved in (False, True):
        check_op(OPS["rope"].call, reference, *args, interleaved)
        check_gradients(OPS["rope"].call, reference, *args, interleaved)


def test_interleaved_is_a_product_of_complex_numbers():
    x, turns = randn(3, 9, 64), torch.polar(torch.ones(9, 32), randn(9, 32))
    cos, sin = (part.repeat_interleave(2, -1) for part in (turns.real, turns.imag))
    expected = torch.view_as_real(torch.view_as_complex(x.view(3, 9, 32, 2)) * turns)
    torch.testing.assert_close(rope(x, cos, sin, interleaved=True), expected.flatten(-2))


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", ["sim", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [2, 150])
def test_interleaved_on_other_targets(target, size):
    if target == "triton":
        pytest.importorskip("triton")
    args = randn(2, 67, size), *randn(2, 67, size), True
    with pypto_ops.target(target):
        check_op(OPS["rope"].call, reference, *args)
        check_gradients(OPS["rope"].call, reference, *args)


def test_opcheck_of_interleaved():
    opcheck_with_private_ops(rope.default, randn(2, 5, 24), *randn(2, 5, 24), interleaved=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("table", [(67, 64), (2, 1, 67, 64)])
def test_heads_of_a_projection(table, dtype):
    check(randn(2, 67, 3, 64, dtype=dtype).transpose(1, 2), *randn(2, *table, dtype=dtype))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 9, 1, 64), (2, 1, 1, 64)),
        ((70, 2), (70, 2)),
        ((70,), (70,)),
        ((2, 8202), (8202,)),
        ((9, 30), (5, 1, 30)),
        ((70, 30), (70, 1)),
        ((2, 3, 4, 5, 6), (2, 1, 4, 1, 6)),
        ((2, 0, 8), (0, 8)),
    ],
)
def test_sizes_and_broadcasting(shapes):
    check(randn(*shapes[0]), *randn(2, *shapes[1]))


@pytest.mark.parametrize("layout", REPEATS)
def test_strides_of_zero(layout):
    check(*(layout(x) for x in randn(3, 2, 9, 22)))


def test_fp32_tables_promote():
    check(randn(3, 9, 64, dtype=torch.bfloat16), *randn(2, 9, 64))


def test_vmap_of_tables_of_two_ranks():
    check_vmap_of_shapes(rope, (2, 4, 6), (4, 6), (6,))


@pytest.mark.cpu_only
def test_the_npu_peer():
    def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
        assert x.dim() == r1.dim() == r2.dim() == 4
        return reference(x, r1, r2, {"half": False, "interleave": True}[rotary_mode])

    check_npu_peers("rope", npu_rotary_mul=npu_rotary_mul)


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match=r"even last axis, but x is \[2, 7\]"):
        rope(*randn(3, 2, 7))
    with pytest.raises(pypto_ops.LaunchError, match=r"\[2, 8\] and \[4\] and \[4\]"):
        rope(randn(2, 8), *randn(2, 4))
    with pytest.raises(TypeError, match=r"sin in fp32.* got torch.float64"):
        rope(randn(8), randn(8), randn(8).double())
