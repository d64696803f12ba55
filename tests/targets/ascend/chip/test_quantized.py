"""The quantized ops at sizes and values that the selftest does not reach."""

import pytest
import torch
from support import randn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned_allocations")]
ops = torch.ops.pypto
E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


@pytest.mark.parametrize("dtype", [E4M3, FP4], ids=str)
def test_any_bits_in_mx(chip, dtype):
    bits = torch.randint(-(2**31), 2**31, (8288,), dtype=torch.int32)
    ops.quantize_mx(torch.cat([bits, bits.sort().values, bits >> 9]).view(torch.float32), dtype)
    assert chip.launches  # which the fixture has compared with sim


@pytest.mark.parametrize(("block", "dtype"), [(32, E4M3), (32, FP4), (128, torch.int8)], ids=str)
def test_products(chip, block, dtype):
    for m, k, n in [(1, 4288, 19), (131, 130, 35), (3, 1200, 259)]:
        (a, scale_a), (b, scale_b) = (
            ops.quantize_mx(x, dtype) if block == 32 else ops.quantize(x, dtype, block)
            for x in (randn(m, k), randn(n, k))
        )
        assert ops.quant_matmul(a, b.t(), scale_a, scale_b.t(), randn(n)).isfinite().all()
    assert chip.launches == 9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_weight_of_4_bits(chip, dtype):
    for m, k, n, groups in [(1, 2, 1, 1), (1, 1190, 131, 35), (131, 70, 19, 1)]:
        x, scales = randn(m, k, dtype=dtype).requires_grad_(), randn(n, groups, dtype=dtype)
        weight = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        ops.weight_quant_linear(x, weight, scales, scales).sum().backward()
        assert x.grad.isfinite().all()
    assert chip.launches == 6
