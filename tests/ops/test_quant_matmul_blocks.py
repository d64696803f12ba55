"""`quant_matmul` with scales along K: those of MX, and fp32 ones for blocks of 128."""

import pytest
import torch
from op_checks import LAYOUTS, stepped
from support import FLOATS, check_op, randn, whole

import pypto_ops
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_named

ops, reference = torch.ops.pypto, OPS["quant_matmul"].eager
INT8, E4M3, E5M2, FP4 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
# The size of a block along K, and the operands' dtype.
KINDS = [(32, E4M3), (32, FP4), (128, INT8)]
KINDS += [pytest.param(*x, marks=pytest.mark.slow) for x in [(32, E5M2), (128, E4M3), (128, E5M2)]]
every_kind = pytest.mark.parametrize(("block", "dtype"), KINDS, ids=str)


def stored(values, dtype):
    """Whole numbers from -3 to 3, which every format holds."""
    if dtype is not FP4:
        return values.to(dtype)
    codes = torch.tensor([0, 2, 4, 5])[values.abs().long()] + 8 * (values < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte().view(FP4)


def operand(rows, k, block, dtype, shared=1):
    """As it is stored, its scales, and what it stands for. `shared` rows have one scale."""
    values = whole(*rows, k)
    scales = 2.0 ** torch.randint(-2, 3, (*rows[:-1], -(-rows[-1] // shared), -(-k // block)))
    spread = scales.repeat_interleave(block, -1).repeat_interleave(shared, -2)
    exact = values.double() * spread[..., : rows[-1], :k]
    return stored(values, dtype), scales.to(E8M0) if block == 32 else scales, exact


def check(block, dtype, rows, k, n, shared=1):
    """These sums are exact in any order."""
    a, scale_a, left = operand(rows, k, block, dtype)
    b, scale_b, right = operand((n,), k, block, dtype, shared)
    args = a, b.t(), scale_a, scale_b.t(), stepped(whole(n))
    expected = (left @ right.t() + args[-1]).float()
    assert torch.equal(ops.quant_matmul(*args), expected)
    assert torch.equal(reference(*args), expected)


@every_kind
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 4288, 70), (70, 2, 1), (33, 98, 17), (257, 1120, 515), (0, 64, 5), (9, 0, 8), (4, 256, 0)],
)
def test_tails_and_empty_operands(block, dtype, m, k, n):
    for shared in (1, 128) if block == 128 else (1,):
        check(block, dtype, (m,), k, n, shared)


@every_kind
def test_strides(block, dtype):
    (a, scale_a, _), (b, scale_b, _) = (operand(x, 256, block, dtype) for x in ((2, 3, 9), (70,)))
    for layout in [*LAYOUTS, torch.Tensor.contiguous]:
        args = [
            layout(x.view(torch.uint8) if x.itemsize == 1 else x).view(x.dtype)
            for x in (a, b.t(), scale_a, scale_b.t())
        ]
        assert torch.equal(ops.quant_matmul(*args), reference(*args))


@every_kind
def test_the_kernels_are_clean_under_sim(block, dtype):
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(block, dtype, (129,), 1216, 130, 128 if block == 128 else 1)


@pytest.mark.parametrize(("block", "dtype"), [*KINDS, (None, INT8)], ids=str)
def test_quantized_tensors_go_in_as_they_are(block, dtype):
    x, weight = randn(2, 20, 512), randn(70, 512)
    (a, scale_a), (b, scale_b) = (
        ops.quantize_mx(y, dtype) if block == 32 else ops.quantize(y, dtype, block)
        for y in (x, weight)
    )
    args = a, b.t(), scale_a, scale_b.t()
    check_op(ops.quant_matmul, reference, *args)
    exact = x @ weight.t()
    limit = {INT8: 0.02, E4M3: 0.06, E5M2: 0.1, FP4: 0.2}[dtype]
    assert (ops.quant_matmul(*args) - exact).norm() < limit * exact.norm()
    assert len(make_plan(OPS["quant_matmul"], args, target_named("sim")).steps) == 1


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("out", FLOATS[1:], ids=str)
@pytest.mark.parametrize("bias", FLOATS, ids=str)
def test_the_dtypes_of_the_result_and_the_bias(block, dtype, out, bias):
    (a, scale_a, left), (b, scale_b, right) = (operand((n,), 256, block, dtype) for n in (20, 70))
    bias = whole(1, 70, dtype=bias)
    ours = ops.quant_matmul(a, b.t(), scale_a, scale_b.t(), bias, out)
    assert torch.equal(ours, (left @ right.t() + bias).to(out))


def test_mx_scales_at_the_ends_of_their_range():
    ones = torch.ones(2, 64).to(E4M3)
    scale_a = torch.tensor([[0, 254], [255, 127]], dtype=torch.uint8).view(E8M0)
    scale_b = torch.tensor([[254], [0]], dtype=torch.uint8).view(E8M0)
    out = ops.quant_matmul(ones, ones[:1].t(), scale_a, scale_b)
    assert out[0].item() == 64 and out[1].isnan()


def test_bad_input():
    a, scale_a, _ = operand((4,), 256, 32, E4M3)
    b, scale_b = a.t(), scale_a.t()
    with pytest.raises(TypeError, match="both scales in float8_e8m0fnu or neither"):
        ops.quant_matmul(a, b, scale_a, scale_b.float())
    with pytest.raises(TypeError, match=r"with MX scales needs .* a is torch.int8"):
        ops.quant_matmul(a.view(INT8), b.view(INT8), scale_a, scale_b)
    with pytest.raises(TypeError, match=r"with MX scales in float4_e2m1fn_x2, but a is"):
        ops.quant_matmul(a.view(FP4), b.view(FP4), randn(4), randn(4))
    with pytest.raises(pypto_ops.LaunchError, match=r"MX scale_b as \[8, 4\], got \[4, 8\]"):
        ops.quant_matmul(a, b, scale_a, scale_a)
    with pytest.raises(pypto_ops.LaunchError, match=r"blocks of 128, as \[4, 2\], got \[4, 8\]"):
        ops.quant_matmul(a, b, scale_a.float(), scale_b.float())
    with pytest.raises(pypto_ops.LaunchError, match=r"as \[2, 1\] or \[2, 4\], got \[2, 3\]"):
        ops.quant_matmul(a, b, randn(4, 2), randn(2, 3))
