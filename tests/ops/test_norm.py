import pytest
import torch
from op_checks import (
    assert_all_match,
    check_gradients,
    check_npu_peers,
    check_outputs,
    check_vmap_of_shapes,
    gradients,
    opcheck_with_private_ops,
    repeated_rows,
    stepped,
)
from support import FLOATS, assert_matches_eager, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
ops = torch.ops.pypto


layer_norm, rms_norm = OPS["layer_norm"].eager, OPS["rms_norm"].eager


def check(op, *args):
    check_outputs(OPS[op].overload, OPS[op].eager, *args)
    check_gradients(OPS[op].overload, OPS[op].eager, *args)


def check_all(x, weight, bias, *eps):
    check("layer_norm", x, weight, bias, *eps)
    check("rms_norm", x, weight, *eps)
    check("add_rms_norm", x, torch.randn_like(x), weight, *eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 67, 769), (3, 9001)])
def test_values_and_gradients(shape, dtype):
    check_all(randn(*shape, dtype=dtype) + 1, *randn(2, shape[-1], dtype=dtype))


@pytest.mark.parametrize("shape", [(3000, 30), (1000,), (5, 4096), (2, 150_000), (0, 30), (4, 0)])
def test_sizes(shape):
    check_all(randn(*shape), *randn(2, shape[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cols", [33, 64, 65, 255, 512, 2047, 4097, 8192])
def test_every_chunk_width(cols, dtype):
    check_all(randn(131, cols, dtype=dtype), *randn(2, cols, dtype=dtype))


def test_no_weight():
    check_all(randn(70, 30), None, None)
    check("layer_norm", randn(70, 30), None, randn(30))


def test_eps():
    check_all(randn(70, 30) * 1e-5, *randn(2, 30), 1e-12)
    check_all(randn(70, 30), *randn(2, 30), 0.5)


def test_rows_of_one_element_or_of_zeros():
    weight, bias = randn(2, 30)
    assert torch.equal(ops.layer_norm(torch.zeros(3, 30), weight, bias), bias.expand(3, 30))
    assert torch.equal(ops.rms_norm(torch.zeros(3, 30), weight), torch.zeros(3, 30))
    assert torch.equal(ops.layer_norm(randn(9, 1), weight[:1], bias[:1]), bias[:1].expand(9, 1))


@pytest.mark.parametrize("shape", [(300, 769), (50, 9001)])
def test_a_mean_far_from_zero(shape):
    check("layer_norm", randn(*shape) + 1e4, *randn(2, shape[-1]))


@pytest.mark.parametrize("cols", [30, 768, 9001])
@pytest.mark.parametrize("eps", [1e-5, 1e-12])
def test_a_constant_row(cols, eps):
    x = torch.tensor([3.3, 1e-20, 10_000.1, -7.7e9, 1e18])[:, None].repeat(1, cols)
    weight, bias = randn(2, cols)
    assert torch.equal(ops.layer_norm(x, weight, bias, eps), bias.expand_as(x))
    assert torch.equal(ops.layer_norm(x * 1e12, weight, bias, eps), bias.expand_as(x))

    grad = torch.randn_like(x)
    grad_x, grad_weight, _ = gradients(ops.layer_norm, [x, weight, bias, eps], [grad])
    slope = grad.double() * weight
    exact = (slope - slope.mean(-1, keepdim=True)) / eps**0.5
    assert (grad_x - exact).norm() <= 2 * torch.finfo().eps * exact.norm()
    assert not grad_weight.any()
    assert not gradients(ops.layer_norm, [x, None, None, eps], [torch.full_like(x, 3.3)])[0].any()


@pytest.mark.parametrize("cols", [30, 768, 9001])
@pytest.mark.parametrize("offset", [10, 1e3, 1e5])
def test_no_offset_costs_accuracy(cols, offset):
    """The result is as close as eager's is on the same rows without their offset."""
    x, grad = randn(2, 8, cols) + offset
    near, small, exact = x - offset, grad - offset, x.double() - offset
    assert_matches_eager(ops.layer_norm(x), layer_norm(near), layer_norm(exact))
    assert_all_match(
        gradients(ops.layer_norm, [x], [grad]),
        gradients(layer_norm, [near], [small]),
        gradients(layer_norm, [exact], [grad.double() - offset]),
    )


@pytest.mark.parametrize("cols", [30, 768, 9001])
def test_a_spread_of_a_few_last_places(cols):
    check("layer_norm", randn(8, cols) + 1e7, *randn(2, cols), 1e-12)


def test_fp16_squares_do_not_overflow():
    check_all((randn(9, 769) * 1e3).half(), *randn(2, 769).half())


def test_nan_stays_in_its_row():
    x = randn(9, 30)
    x[2, 5], x[7, 29] = torch.nan, torch.inf
    torch.testing.assert_close(ops.layer_norm(x), layer_norm(x), equal_nan=True)
    # PyTorch's CUDA kernel makes NaN of the whole row that has an infinity.
    torch.testing.assert_close(ops.rms_norm(x).cpu(), rms_norm(x.cpu()), equal_nan=True)


@pytest.mark.cpu_only  # PyTorch's CUDA kernel refuses this mixture
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_fp32_weights_on_bf16_rows():
    check_all(randn(67, 769, dtype=torch.bfloat16), *randn(2, 769))


def test_repeated_rows():
    check_all(repeated_rows(randn(2, 3, 9, 30)), stepped(randn(30)), stepped(randn(30)))


def test_a_frozen_weight():
    x, weight = randn(9, 30).requires_grad_(), randn(30)
    grads = [torch.autograd.grad(f(x, weight).sum(), x) for f in (ops.rms_norm, rms_norm)]
    torch.testing.assert_close(*grads)


def test_the_residual_broadcasts_and_promotes():
    check("add_rms_norm", randn(4, 9, 30), randn(9, 30), randn(30))
    check("add_rms_norm", randn(9, 30, dtype=torch.bfloat16), randn(9, 30), randn(30))


@pytest.mark.parametrize("cols", [769, 9001])
def test_the_fused_form_equals_its_two_steps(cols):
    x, residual = randn(2, 5, cols, dtype=torch.bfloat16)
    weight = randn(cols, dtype=torch.bfloat16)
    normed, total = ops.add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, ops.rms_norm(total, weight))


def test_opcheck_with_no_weight():
    opcheck_with_private_ops(ops.rms_norm, randn(30, 4).t())


def test_vmap_of_a_vector():
    check_vmap_of_shapes(ops.rms_norm, (5,), (5,))
    check_vmap_of_shapes(ops.add_rms_norm, (5,), (4, 5), (5,))


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", ["layer_norm", "add_rms_norm"])
def test_rows_in_segments_are_clean_under_sim(op):
    x, residual = randn(2, 3, 4099)
    args = (x, randn(4099)) if op == "layer_norm" else (x, residual, randn(4099))
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(op, *args)


@pytest.mark.cpu_only
def test_the_npu_peers():
    check_npu_peers("rms_norm", npu_rms_norm=lambda x, w, eps: (rms_norm(x, w, eps), None))
    check_npu_peers(
        "add_rms_norm", npu_add_rms_norm=lambda x, y, w, eps: (rms_norm(x + y, w, eps), None, x + y)
    )


def test_bad_input():
    with pytest.raises(pypto_ops.LaunchError, match=r"weight as \[3\].* got \[2\]"):
        ops.rms_norm(randn(2, 3), randn(2))
    with pytest.raises(pypto_ops.LaunchError, match=r"bias as \[3\].* got \[1, 3\]"):
        ops.layer_norm(randn(2, 3), None, randn(1, 3))
    with pytest.raises(pypto_ops.LaunchError, match="x has none"):
        ops.layer_norm(randn())
    with pytest.raises(TypeError, match=r"residual in fp32.* got torch.float64"):
        ops.add_rms_norm(randn(3), randn(3).double())
    with pytest.raises(pypto_ops.LaunchError, match=r"\[2, 3\] and \[4\]"):
        ops.add_rms_norm(randn(2, 3), randn(4))
