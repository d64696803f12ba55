import pytest
import torch
from op_checks import assert_all_match, check_npu_peers, gradients
from support import FLOATS, randn, slow, to_double

import pypto_ops
from pypto_ops.registry.op import OPS
from pypto_ops.registry.samples import WITH_PARAMETERS

linear, reference = torch.ops.pypto.weight_quant_linear, OPS["weight_quant_linear"].eager
FP32, BF16, FP16 = FLOATS


def codes_and_weight(n, k, bits):
    if bits == 8:
        codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        return codes, codes
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    return codes, codes[:, 0::2] + 16 * codes[:, 1::2]


def check(x, weight, scales, zeros=None, bias=None):
    """The result, and the gradients of `x` and `bias`."""
    seeds = [randn(*x.shape[:-1], len(weight), dtype=x.dtype)]

    def results(op, convert=lambda x: x):
        def call(x, bias):
            return op(x, weight, convert(scales), convert(zeros), bias)

        args = convert(x), convert(bias)
        return call(*args), *gradients(call, args, seeds)

    assert_all_match(results(linear), results(reference), results(reference, to_double))


@pytest.mark.parametrize(
    ("dtype", "parameters", "bits"),
    [
        case if case in [(BF16, BF16, 4), (FP32, FP32, 8)] else slow(*case)
        for case in ((*dtypes, bits) for dtypes in WITH_PARAMETERS for bits in (4, 8))
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["cpu", slow("sim")])
def test_each_weight_is_what_the_formula_says(dtype, parameters, bits, target):
    """A product with the identity shows the weight, in both passes. 35 groups take two loads."""
    n, k, groups = 131, 630, 35
    codes, weight = codes_and_weight(n, k, bits)
    scales = randn(n, groups, dtype=parameters)
    for zeros in (None, torch.randint(16, (n, groups), dtype=torch.uint8)):
        zero = (8 if bits == 4 else 0) if zeros is None else zeros.repeat_interleave(18, 1)
        expected = ((codes.float() - zero) * scales.repeat_interleave(18, 1)).to(dtype)
        x = torch.eye(k, dtype=dtype, requires_grad=True)
        with pypto_ops.target(target):
            out = linear(x, weight, scales, zeros)
            (grad,) = torch.autograd.grad(out, x, torch.eye(k, n, dtype=dtype))
        assert torch.equal(out.t(), expected) and torch.equal(grad[:n], expected)


@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 4), (FP32, 8), slow(FP16, 8), slow(FP32, 4)])
@pytest.mark.parametrize(
    ("m", "k", "n", "groups"),
    [
        (1, 2, 1, 1),
        (1, 8448, 70, 66),
        (3, 1280, 17, 80),
        (130, 1400, 259, 2),
        (2, 70000, 3, 1),
        (0, 32, 5, 2),
        (4, 0, 5, 1),
        (4, 32, 0, 2),
    ],
)
def test_awkward_sizes_with_zeros_and_a_bias(dtype, bits, m, k, n, groups):
    scales, zeros = randn(n, groups, dtype=dtype) / 64, randn(n, groups, dtype=dtype) + 7
    weight = codes_and_weight(n, k, bits)[1]
    check(randn(m, k, dtype=dtype), weight, scales, zeros, randn(n, dtype=dtype))


def test_an_odd_k_and_a_single_vector():
    check(randn(301), codes_and_weight(70, 301, 8)[1], randn(70, 1))


def test_what_quantize_returns_is_a_weight():
    x, weight = randn(5, 256), randn(70, 256)
    out = linear(x, *torch.ops.pypto.quantize(weight, torch.int8, 128))
    assert (out - x @ weight.t()).norm() < 0.01 * out.norm()


@pytest.mark.slow
@pytest.mark.parametrize("zeros", [torch.int32, FP16, FP32], ids=str)
def test_parameters_in_other_dtypes_are_not_rounded_to_that_of_x(zeros):
    weight, scales = codes_and_weight(70, 64, 4)[1], randn(70, 2, dtype=FP16)
    check(randn(5, 64, dtype=BF16), weight, scales, (4 * randn(70, 2)).to(zeros), randn(70))


def test_autocast_leaves_the_weight_and_its_scales():
    x, weight, scales = randn(5, 64), codes_and_weight(70, 64, 4)[1], randn(70, 2, dtype=BF16)
    with torch.autocast("cpu", BF16):
        out = linear(x, weight, scales)
    assert torch.equal(out, linear(x.to(BF16), weight, scales))


def test_the_npu_peer():
    def npu_weight_quant_batchmatmul(x, weight, scale, offset, *, antiquant_group_size):
        if weight.dtype is torch.int32:
            nibbles = [weight << 28 - 4 * i >> 28 for i in range(8)]
            weight = torch.stack(nibbles, 1).flatten(0, 1)
        assert offset is None
        return x @ (weight * scale.repeat_interleave(antiquant_group_size or len(weight), 0))

    check_npu_peers(
        "weight_quant_linear", npu_weight_quant_batchmatmul=npu_weight_quant_batchmatmul
    )


def test_bad_input():
    x, weight, scales = randn(4, 96), codes_and_weight(5, 96, 4)[1], randn(5, 2)
    with pytest.raises(TypeError, match=r"weight in int8, or .* got torch.int32"):
        linear(x, weight.int(), scales)
    with pytest.raises(TypeError, match=r"zeros in .* got torch.bool"):
        linear(x, weight, scales, scales.bool())
    with pytest.raises(pypto_ops.LaunchError, match=r"got \[4, 96\] and torch.int8 \[5, 48\]"):
        linear(x, weight.char(), scales)
    with pytest.raises(pypto_ops.LaunchError, match=r"scales as \[5, groups\], got \[2, 5\]"):
        linear(x, weight, scales.t())
    with pytest.raises(pypto_ops.LaunchError, match=r"zeros as \[5, 2\]"):
        linear(x, weight, scales, randn(5, 1))
    with pytest.raises(pypto_ops.LaunchError, match=r"bias as \[5\]"):
        linear(x, weight, scales, None, randn(4))
    for groups in (0, 5, 12):
        with pytest.raises(pypto_ops.LaunchError, match=f"K is 96 and scales has {groups} groups"):
            linear(x, weight, randn(5, groups))
    with pytest.raises(pypto_ops.LaunchError, match="no derivative for scales"):
        linear(x, weight, scales.requires_grad_()).sum().backward()
