import pytest
import torch
from op_checks import (
    LAYOUTS,
    check_gradients,
    check_npu_peers,
    check_vmap_of_shapes,
    gradients,
    opcheck,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
linear = torch.ops.pypto.linear

reference = OPS["linear"].eager
ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu"]


def operands(m, k, n, dtype=torch.float32):
    x, weight = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype) / max(k, 1) ** 0.5
    return x, weight, randn(n, dtype=dtype), randn(m, n, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype):
    x, weight, bias, residual = operands(37, 70, 90, dtype)
    check_op(linear, reference, x, weight, bias, activation, residual)
    check_gradients(linear, reference, x, weight, bias, activation, residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    large = torch.tensor([50, 100, 1e4, 1e10, 1e15, 1e30])
    x = torch.cat([torch.linspace(-12, 12, 4001), large, -large])[:, None]
    args = x, torch.ones(1, 1), None, activation
    exact = x.double(), torch.ones(1, 1).double(), None, activation
    torch.testing.assert_close(linear(*args), reference(*exact).float(), rtol=2e-6, atol=2e-7)
    seeds = [torch.ones_like(x)]
    slope, expected = gradients(linear, args, seeds)[0], gradients(reference, exact, seeds)[0]
    torch.testing.assert_close(slope, expected.float(), rtol=2e-6, atol=1e-6)
    assert linear(torch.full((1, 1), torch.nan), *args[1:]).isnan().all()


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 300, 70), (2, 1, 300), (70, 9, 1), (257, 131, 259), (0, 4, 5), (9, 0, 8), (4, 5, 0)],
)
def test_tails_and_empty_operands(m, k, n):
    x, weight, bias, residual = operands(m, k, n)
    check_op(linear, reference, x, weight, bias, "relu", residual)
    check_gradients(linear, reference, x, weight, bias, "relu", residual)


@pytest.mark.parametrize("shape", [(20,), (3, 5, 20), (2, 3, 1, 20), (2, 2, 3, 5, 20)])
def test_leading_axes(shape):
    x, weight = randn(*shape), randn(70, 20)
    check_op(linear, reference, x, weight)
    check_op(linear, reference, x, weight, randn(70))
    check_op(linear, reference, x, weight, None, "none", randn(*shape[:-1], 70))
    check_gradients(linear, reference, x, weight, randn(70))


@pytest.mark.parametrize("shape", [(), (1,), (9, 1), (9, 70), (8, 1, 70), (8, 9, 70)])
def test_bias_and_residual_broadcast(shape):
    args = randn(8, 9, 20), randn(70, 20), randn(*shape), "relu", randn(*shape)
    check_op(linear, reference, *args)
    if len(shape) > 1:
        check_gradients(linear, reference, *args)


def test_a_residual_can_widen_the_shape_and_the_dtype():
    x, weight, bias, _ = operands(9, 20, 70, torch.bfloat16)
    for residual in (randn(9, 70), randn(3, 1, 70, dtype=torch.bfloat16)):
        check_op(linear, reference, x, weight, bias, "none", residual)
        check_gradients(linear, reference, x, weight, bias, "none", residual)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("position", [0, 1, 2, 4])
def test_strides(layout, position):
    args = [randn(2, 3, 9, 20), randn(17, 20), randn(9, 17), "relu", randn(2, 3, 9, 17)]
    args[position] = layout(args[position])
    check_op(linear, reference, *args)


def test_only_the_wanted_gradient_is_made():
    x, weight, bias, residual = operands(9, 20, 70)
    linear(x, weight, bias, "relu", residual.requires_grad_()).sum().backward()
    assert torch.equal(residual.grad, torch.ones(9, 70))


def test_an_optimizer_that_hides_its_updates():
    x, weight, bias, residual = operands(19, 72, 72)
    optimizer = torch.optim.AdamW([weight.requires_grad_()], lr=0.1, fused=True)
    for _ in range(3):
        check_op(linear, reference, x, weight, bias, "gelu", residual)
        weight.grad = torch.randn_like(weight)
        optimizer.step()


def test_opcheck_of_a_residual_that_widens_the_result():
    opcheck(linear, randn(4, 5), randn(3, 5), randn(3), "gelu", randn(2, 4, 3))


def test_vmap_of_a_vector_and_of_a_wider_residual():
    check_vmap_of_shapes(linear, (5,), (6, 5), (6,))
    check_vmap_of_shapes(lambda x, w, y: linear(x, w, residual=y), (4, 5), (6, 5), (2, 1, 6))


@pytest.mark.cpu_only
def test_the_npu_peers():
    check_npu_peers("linear")


def test_bad_input():
    x, weight, bias, _ = operands(4, 5, 3)
    with pytest.raises(pypto_ops.LaunchError, match=r"got \[4, 5\] and \[5, 3\]"):
        linear(x, weight.t())
    with pytest.raises(pypto_ops.LaunchError, match=r"bias \[4\]"):
        linear(x, weight, randn(4))
    with pytest.raises(pypto_ops.LaunchError, match=r"\[4, 3\] and \[5\]"):
        linear(x, weight, residual=randn(5))
    with pytest.raises(pypto_ops.LaunchError, match=r"gelu_tanh, silu; got 'tanh'"):
        linear(x, weight, bias, "tanh")
    with pytest.raises(TypeError, match=r"bias is torch.float16"):
        linear(x, weight, bias.half())
