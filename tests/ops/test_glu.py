import pytest
import torch
from op_checks import (
    REPEATS,
    check_gradients,
    check_npu_peers,
    check_vmap_of_shapes,
    gradients,
    opcheck_with_private_ops,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
swiglu = torch.ops.pypto.swiglu


reference = OPS["swiglu"].eager


def check(gate, up):
    check_op(swiglu, reference, gate, up)
    check_gradients(swiglu, reference, gate, up)


@pytest.mark.parametrize("dtype", FLOATS)
def test_halves_of_one_projection(dtype):
    check(*(3 * randn(3, 37, 2 * 701, dtype=dtype)).chunk(2, dim=-1))


@pytest.mark.parametrize(
    "shapes",
    [((), ()), ((4097,), (4097,)), ((70, 90), (90,)), ((70, 1), (3, 1, 90)), ((0, 3), (3,))],
)
def test_sizes_and_broadcasting(shapes):
    check(*(randn(*shape) for shape in shapes))


@pytest.mark.parametrize("layout", REPEATS)
def test_strides_of_zero(layout):
    check(layout(randn(3, 9, 21)), layout(randn(3, 9, 21)))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_geglu(approximate):
    args = torch.ops.pypto.geglu, OPS["geglu"].eager, 3 * randn(37, 72), randn(72), approximate
    check_op(*args)
    check_gradients(*args)


def test_geglu_refuses_an_unknown_approximation():
    with pytest.raises(pypto_ops.LaunchError, match="'none' or 'tanh', got 'fast'"):
        torch.ops.pypto.geglu(randn(3), randn(3), "fast")


def test_promotion():
    check(randn(999, dtype=torch.bfloat16), randn(999))


def test_extreme_gates():
    args = torch.tensor([-1e30, -200, -80, 0, 80, 200, 1e30, torch.nan]), randn(8)
    torch.testing.assert_close(swiglu(*args), reference(*args), equal_nan=True)
    grads = (gradients(function, args, [torch.ones(8)]) for function in (swiglu, reference))
    torch.testing.assert_close(*grads, equal_nan=True)


def test_opcheck_of_a_broadcast():
    opcheck_with_private_ops(swiglu, randn(5, 4).t(), randn(5))


def test_vmap_of_a_broadcast():
    check_vmap_of_shapes(swiglu, (4, 5), (5,))


@pytest.mark.cpu_only
def test_the_npu_peer():
    check_npu_peers("swiglu", npu_swiglu=lambda x, dim: reference(*x.chunk(2, dim)))


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match=r"\[2, 3\] and \[4\]"):
        swiglu(randn(2, 3), randn(4))
    with pytest.raises(TypeError, match=r"gate in fp32.* got torch.int64"):
        swiglu(torch.arange(3), randn(3))
