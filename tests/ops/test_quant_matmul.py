import pytest
import torch
from op_checks import (
    LAYOUTS,
    check_npu_peers,
    stepped,
    transposed,
)
from support import FLOATS, check_op, randn

import pypto_ops
from pypto_ops.registry.op import OPS

pytestmark = pytest.mark.usefixtures("each_device")
quant_matmul, reference = torch.ops.pypto.quant_matmul, OPS["quant_matmul"].eager


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def check(a, b, scale_a, scale_b, bias=None, out_dtype=None):
    """The integer product is exact, so the fp32 steps after it must agree to the bit."""
    rows = scale_a.reshape(()) if scale_a.numel() == 1 else scale_a.reshape(*a.shape[:-1], 1)
    expected = (a.double() @ b.double()).float() * rows * scale_b.reshape(-1)
    expected = (expected if bias is None else expected + bias).to(out_dtype or torch.float32)
    ours = quant_matmul(a, b, scale_a, scale_b, bias, out_dtype)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 700, 70), (70, 1, 1), (33, 65, 17), (257, 1100, 259), (0, 4, 5), (9, 0, 8), (4, 5, 0)],
)
def test_tails_and_empty_operands(m, k, n):
    for b in (int8(k, n), transposed(int8(k, n))):
        check(int8(m, k), b, randn(m), randn(n), randn(n))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes(dtype):
    scale_a, scale_b = randn(20, dtype=dtype) / 100, randn(30) / 100
    check(int8(20, 70), int8(70, 30), scale_a, scale_b, randn(30, dtype=dtype), dtype)


@pytest.mark.parametrize("rows", [(), (1,), (1, 1), (2, 20), (2, 20, 1)])
@pytest.mark.parametrize("cols", [(), (1, 1), (20,), (1, 20)])
def test_scales_per_tensor_row_and_column(rows, cols):
    for _ in range(2):
        check(int8(2, 20, 33), int8(33, 20), randn(*rows), randn(*cols))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    vectors = (stepped(randn(*shape)) for shape in [(2, 3, 9), (17,), (17,)])
    check(layout(int8(2, 3, 9, 40)), layout(int8(40, 17)), *vectors)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 700, 70), (257, 1100, 259), (9, 0, 8)])
def test_fp8(dtype, m, k, n):
    b = randn(k, n, dtype=dtype)
    b = transposed(b) if dtype is torch.float8_e4m3fn else b
    check_op(quant_matmul, reference, randn(m, k, dtype=dtype), b, randn(m), randn(n), randn(n))


@pytest.mark.cpu_only
def test_fp8_is_free_of_hazards():
    a, b = (torch.randint(-4, 5, shape).to(torch.float8_e4m3fn) for shape in ((33, 300), (300, 17)))
    with pypto_ops.target("sim"):
        check(a, transposed(b), randn(33), randn(17), randn(17))


def test_the_longest_sum_does_not_overflow():
    a = torch.full((2, 2**17), -128, dtype=torch.int8)
    check(a[:, 1:], a[:, 1:].t(), randn(), randn())
    with pytest.raises(pypto_ops.LaunchError, match="at most 131071"):
        quant_matmul(a, a.t(), randn(), randn())


def test_opcheck_with_a_bias_and_scales_that_are_matrices():
    args = int8(4, 8), int8(8, 3), randn(4, 1), randn(1, 3), randn(3), torch.bfloat16
    torch.library.opcheck(quant_matmul, args)


@pytest.mark.cpu_only
def test_the_npu_peer():
    def npu_quant_matmul(
        a, b, scale, *, pertoken_scale, output_dtype, group_sizes=None, **scale_dtypes
    ):
        if group_sizes is None:
            return (a.float() @ b.float() * scale * pertoken_scale[:, None]).to(output_dtype)
        if scale_dtypes:  # pairs of MX scales, as [M, K / 64, 2] and [K / 64, N, 2]
            pertoken_scale = pertoken_scale.flatten(1).view(scale_dtypes["pertoken_scale_dtype"])
            scale = scale.mT.flatten(0, 1).view(scale_dtypes["scale_dtype"])
        (k, n), (_, across, along) = b.shape, group_sizes
        left = a.float() * pertoken_scale.float().repeat_interleave(along, 1)[:, :k]
        spread = scale.float().repeat_interleave(along, 0).repeat_interleave(across, 1)
        return (left @ (b.float() * spread[:k, :n])).to(output_dtype)

    check_npu_peers(
        "quant_matmul", npu_quant_matmul=npu_quant_matmul, float8_e8m0fnu=torch.float8_e8m0fnu
    )


def test_bad_input():
    a, b, one = int8(4, 8), int8(8, 3), torch.ones(())
    with pytest.raises(TypeError, match=r"but a is torch.uint8"):
        quant_matmul(a.byte(), b.byte(), one, one)
    with pytest.raises(TypeError, match=r"both operands.*b is torch.float8_e5m2"):
        quant_matmul(a, b.to(torch.float8_e5m2), one, one)
    with pytest.raises(TypeError, match=r"not torch.int32"):
        quant_matmul(a, b, one, one, None, torch.int32)
    with pytest.raises(pypto_ops.LaunchError, match=r"got \[4, 8\] and \[3, 8\]"):
        quant_matmul(a, b.t(), one, one)
    with pytest.raises(pypto_ops.LaunchError, match=r"scale_a.* \[4\] or \[4, 1\], got \[1, 4\]"):
        quant_matmul(a, b, randn(1, 4), one)
    with pytest.raises(pypto_ops.LaunchError, match=r"scale_b.* got \[3, 1\]"):
        quant_matmul(a, b, one, randn(3, 1))
    with pytest.raises(pypto_ops.LaunchError, match=r"bias as \[3\]"):
        quant_matmul(a, b, one, one, randn(4))
