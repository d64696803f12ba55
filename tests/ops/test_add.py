import pytest
import torch
from op_checks import (
    LAYOUTS,
    check_gradients,
    check_vmap_of_shapes,
    opcheck,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
add = torch.ops.pypto.add


reference = OPS["add"].eager


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (1,), (4097,), (3, 1), (70, 1001), (0,), (3, 0, 2)])
def test_sums_are_exactly_eagers(shape, dtype):
    x, y = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    assert torch.equal(add(x, y), x + y)


@pytest.mark.parametrize(
    "shapes",
    [
        ((300, 7), (7,)),
        ((33, 257), (33, 1)),
        ((5, 1), (1, 5000)),
        ((2, 19, 100), (2, 1, 100)),
        ((2, 1, 3, 1, 5), (4, 1, 6, 5)),
        ((9, 4), ()),
        ((1, 1), (3, 1, 1)),
        ((0, 4), (1, 4)),
    ],
)
def test_broadcasting(shapes):
    x, y = (randn(*shape) for shape in shapes)
    assert torch.equal(add(x, y), x + y)
    assert torch.equal(add(y, x), y + x)
    check_gradients(add, reference, x, y, -0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    x, y = layout(randn(3, 5, 21)), randn(3, 5, 21)
    for a, b in [(x, y), (y, x), (x, x)]:
        assert torch.equal(add(a, b), a + b)


def test_channels_last_is_kept():
    x = randn(2, 5, 4, 3).to(memory_format=torch.channels_last)
    assert add(x, randn(5, 1, 1)).stride() == x.stride()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("alpha", [0, -3, 0.1])
def test_alpha(alpha, dtype):
    check_op(add, reference, randn(999, dtype=dtype), randn(999, dtype=dtype), alpha)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        (torch.bfloat16, torch.linspace(-3, 3, 99)),
        (torch.bfloat16, torch.linspace(-3, 3, 99).half()),
        (torch.bfloat16, torch.tensor(0.75)),
        (torch.float32, torch.tensor(0.3, dtype=torch.float64)),
        (torch.float32, torch.arange(99)),
        (torch.float16, torch.arange(99) % 2 == 0),
    ],
)
def test_promotion(dtype, other):
    x = randn(99, dtype=dtype)
    other = other.to(x.device) if other.dim() else other
    torch.testing.assert_close(add(x, other), x + other, rtol=0, atol=0)


def test_infinities_and_nan():
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, 6e4]).half()
    x, y = values[:, None], values
    torch.testing.assert_close(add(x, y), x + y, equal_nan=True)


def test_gradients_keep_each_inputs_dtype():
    check_gradients(add, reference, randn(30, 70, dtype=torch.bfloat16), randn(70), 2)


def test_opcheck_of_a_broadcast():
    opcheck(add, randn(4, 5).t(), randn(4), 2)


@pytest.mark.parametrize("shapes", [[(5,), (2, 4, 1)], [(), (4,)]])
def test_vmap_of_a_broadcast(shapes):
    check_vmap_of_shapes(add, *shapes)


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match=r"\[2, 3\] and \[4\]"):
        add(randn(2, 3), randn(4))
    with pytest.raises(TypeError, match="float64"):
        add(randn(2), randn(2).double())
    with pytest.raises(TypeError, match="int64"):
        add(torch.arange(2), torch.arange(2))
    with pytest.raises(TypeError, match="alpha"):
        add(randn(2), randn(2), 1j)


def test_forward_mode_is_refused():
    x = torch.ones(3)
    with pytest.raises(pypto_ops.LaunchError, match="forward-mode"):
        torch.func.jvp(lambda x: add(x, x), (x,), (x,))


def test_a_repeated_call_tells_equal_alphas_apart():
    x, y = torch.full((3,), -0.0), torch.ones(3)
    for alpha in (0.0, -0.0, 0, 1.0, 1):
        for _ in range(4):
            ours, eager = torch.ops.pypto.add(x, y, alpha), torch.add(x, y, alpha=alpha)
            assert torch.equal(ours.view(torch.int32), eager.view(torch.int32))
