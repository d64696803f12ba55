import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import LAYOUTS, check_npu_peers, check_outputs
from support import FLOATS, randn

import pypto_ops
from pypto_ops.registry.op import OPS

quantize, quantize_mx = torch.ops.pypto.quantize, torch.ops.pypto.quantize_mx
INT8, E4M3, E5M2, FP4 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
LARGEST = {INT8: 127, E4M3: 448, E5M2: 57344, FP4: 6}


def pairs_of_dtypes(targets, quick):
    return [
        pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow, id=str(pair))
        for pair in ((given, dtype) for given in FLOATS for dtype in targets)
    ]


def check(x, dtype, block=None):
    check_outputs(quantize, OPS["quantize"].eager, x, dtype, block)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    ("given", "dtype"),
    pairs_of_dtypes([INT8, E4M3, E5M2], [(torch.float32, INT8), (torch.bfloat16, E4M3)]),
)
def test_values_times_scales_are_within_half_a_step(given, dtype):
    x = (randn(150, 384) * 2.0 ** torch.randint(-12, 12, (150, 1))).to(given)
    check(x, dtype, 128)
    values, scales = (y.double() for y in quantize(x, dtype, 128))
    blocks, values = (y.double().view(150, 3, 128) for y in (x, values))
    torch.testing.assert_close(scales, blocks.abs().amax(-1) / LARGEST[dtype], rtol=1e-7, atol=0)
    step = 1
    if dtype is not INT8:
        step = torch.finfo(dtype).eps * values.abs().clamp(min=torch.finfo(dtype).tiny)
    assert ((blocks / scales[..., None] - values).abs() <= 0.5001 * step).all()


@pytest.mark.parametrize("block", [None, 1, 7, 128, 2**40])
@pytest.mark.parametrize("shape", [(1,), (3, 129), (2, 3, 1025), (5, 9001), (0, 8), (3, 0)])
def test_awkward_sizes(shape, block):
    check(randn(*shape), INT8, block)


@pytest.mark.usefixtures("host_target")
def test_zeros_ties_and_extremes():
    x = torch.zeros(6, 8)
    x[1] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -126.5, 100.50001, -127])
    x[2, 0], x[3, 0], x[4, :2], x[5, :2] = 3e38, 1e-37, torch.inf, torch.nan
    values, scales = quantize(x, INT8)
    assert values[:4, 0].tolist() == [0, 127, 127, 9] and not values[0].any()
    assert values[1].tolist() == [127, 0, 2, 2, 0, -126, 101, -127]
    expected = torch.tensor([0, 1, 3e38 / 127, 2.0**-126, torch.inf, torch.nan])
    torch.testing.assert_close(scales[:, 0], expected, rtol=1e-7, atol=0, equal_nan=True)


# MX


def sizes_of(dtype):
    """The format's finite values from zero up, in the order of their codes."""
    if dtype is FP4:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    sizes = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return sizes[sizes.isfinite()]


def by_the_specification(x, dtype):
    """The codes of the elements and the scales, found in fp64 by search and not by a cast."""
    blocks, sizes = x.double().unflatten(-1, (-1, 32)), sizes_of(dtype)
    is_finite = blocks.isfinite().all(-1, keepdim=True)
    blocks = blocks.where(is_finite, 0)
    powers = torch.tensor([math.ldexp(1, e) for e in range(-127, 128)], dtype=torch.float64)
    top = 2 ** math.floor(math.log2(sizes[-1]))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (torch.searchsorted(powers, largest / top, right=True) - 1).clamp(min=0)
    middles, scaled = (sizes[1:] + sizes[:-1]) / 2, blocks.abs() / powers[scales]
    down, up = (torch.searchsorted(middles, scaled, right=right) for right in (False, True))
    codes = down.where(down % 2 == 0, up) + blocks.signbit() * (8 if dtype is FP4 else 128)
    codes = codes.flatten(-2)
    codes = codes[..., 0::2] + 16 * codes[..., 1::2] if dtype is FP4 else codes
    return codes.byte(), scales.where(is_finite, 255).squeeze(-1).byte()


def check_mx(x, dtype):
    expected = by_the_specification(F.pad(x, (0, -x.size(-1) % 32)), dtype)
    expected = expected[0][..., : x.size(-1) // (2 if dtype is FP4 else 1)], expected[1]
    for values, scales in (quantize_mx(x, dtype), OPS["quantize_mx"].eager(x, dtype)):
        assert (values.dtype, scales.dtype) == (dtype, torch.float8_e8m0fnu)
        assert torch.equal(values.view(torch.uint8), expected[0])
        assert torch.equal(scales.view(torch.uint8), expected[1])


def hard_blocks(dtype):
    """Each 16-bit pattern among its neighbours and among others. In fp32, also just off a tie."""
    patterns = (
        torch.arange(2**16).to(torch.int16).view(torch.bfloat16 if dtype.itemsize == 4 else dtype)
    )
    patterns = patterns.to(dtype)
    if dtype is torch.float32:
        patterns = torch.cat([(patterns.view(torch.int32) + x).view(dtype) for x in (0, -1, 1)])
    near = patterns.view(-1, 32, 64).mT.reshape(-1)  # a block then spans 16 powers of two, or 2
    far = patterns[torch.randperm(len(patterns))]
    zeros = torch.tensor([0.0, -0.0], dtype=dtype).repeat(1024)
    return torch.cat([patterns, near, far, zeros]).view(-1, 2048)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    ("given", "dtype"),
    pairs_of_dtypes(
        [E4M3, E5M2, FP4], [(torch.float32, FP4), (torch.float32, E4M3), (torch.float16, E5M2)]
    ),
)
def test_mx_follows_the_specification_bit_for_bit(given, dtype):
    check_mx(hard_blocks(given), dtype)


@pytest.mark.parametrize("dtype", [E4M3, FP4], ids=str)
def test_mx_at_awkward_sizes_and_strides(dtype):
    for shape in [(2,), (3, 32), (2, 3, 98), (3, 8192 + 96), (0, 64), (3, 0)]:
        check_mx(randn(*shape), dtype)
    for layout in LAYOUTS:
        check_mx(layout(randn(2, 3, 96)), dtype)


def test_the_npu_peers():
    def npu_dynamic_quant(x, *, dst_type):
        values, scales = OPS["quantize"].eager(x, dst_type)
        return values, scales[..., 0]

    def npu_dynamic_block_quant(x, *, dst_type, row_block_size, col_block_size):
        assert row_block_size == 1
        return OPS["quantize"].eager(x, dst_type, col_block_size)

    def npu_dynamic_mx_quant(x, *, dst_type):
        values, scales = by_the_specification(F.pad(x, (0, -x.size(-1) % 64)), dst_type)
        return values[..., : x.size(-1)].view(dst_type), scales.unflatten(-1, (-1, 2))

    check_npu_peers(
        "quantize",
        npu_dynamic_quant=npu_dynamic_quant,
        npu_dynamic_block_quant=npu_dynamic_block_quant,
    )
    check_npu_peers("quantize_mx", npu_dynamic_mx_quant=npu_dynamic_mx_quant)


def test_bad_input():
    x = randn(4, 7)
    with pytest.raises(TypeError, match=r"x in fp32.* got torch.int8"):
        quantize(x.char(), INT8)
    with pytest.raises(TypeError, match=r"gives int8 or .* not torch.float4_e2m1fn_x2"):
        quantize(x, FP4)
    with pytest.raises(TypeError, match=r"or float4_e2m1fn_x2, not torch.int8"):
        quantize_mx(x, INT8)
    with pytest.raises(pypto_ops.LaunchError, match="positive block or None, got 0"):
        quantize(x, INT8, 0)
    with pytest.raises(pypto_ops.LaunchError, match="last axis of x, which has none"):
        quantize(x[0, 0], INT8)
    with pytest.raises(pypto_ops.LaunchError, match="K must be even, got 7"):
        quantize_mx(x, FP4)
