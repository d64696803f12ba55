import pytest
import torch
import torch.nn.functional as F
from op_checks import LAYOUTS, check_gradients, gradients, opcheck
from support import FLOATS, check_op, randn

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
swiglu = torch.ops.pypto.swiglu


def reference(gate, up):
    return F.silu(gate) * up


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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    check(layout(randn(3, 9, 21)), layout(randn(3, 9, 21)))


def test_promotion():
    check(randn(999, dtype=torch.bfloat16), randn(999))


def test_extreme_gates():
    args = torch.tensor([-1e30, -200, -80, 0, 80, 200, 1e30, torch.nan]), randn(8)
    torch.testing.assert_close(swiglu(*args), reference(*args), equal_nan=True)
    grads = (gradients(function, args, [torch.ones(8)]) for function in (swiglu, reference))
    torch.testing.assert_close(*grads, equal_nan=True)


def test_opcheck():
    opcheck(swiglu, randn(5, 4).t(), randn(5))


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match=r"\[2, 3\] and \[4\]"):
        swiglu(randn(2, 3), randn(4))
    with pytest.raises(TypeError, match=r"gate in fp32.* got torch.int64"):
        swiglu(torch.arange(3), randn(3))
