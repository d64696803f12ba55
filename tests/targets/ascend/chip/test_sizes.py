"""The library and fused kernels at awkward sizes, which reach tails that the selftest does not."""

from dataclasses import replace

import pytest
import torch
from catalog.random_kernels import random_kernel
from support import randn

import pypto_ops
from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.registry.samples import Layer, layer_sample, vector_ops

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned_allocations")]
ops = torch.ops.pypto


def assert_ran(chip, result):
    """The `chip` fixture has compared each launch with sim."""
    assert chip.launches and result.float().isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (1, 576, 193), (15, 7, 3), (17, 1030, 9), (259, 65, 263), (9, 9001, 40)],
)
def test_products(chip, dtype, m, k, n):
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
    assert_ran(chip, ops.linear(x, weight, bias, "silu"))
    assert_ran(chip, ops.matmul(x.T.contiguous().T, weight.T.contiguous()))


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 1, 64), (1, 37, 64), (1, 3001, 64), (3, 131, 64), (133, 133, 64), (19, 19, 40)],
)
def test_attention(chip, queries, keys, width):
    q = randn(1, 6, queries, width, dtype=torch.bfloat16)
    k, v = (randn(1, 2, keys, width, dtype=torch.bfloat16) for _ in range(2))
    assert_ran(chip, ops.attention(q, k, v, None, queries == keys))


@pytest.mark.parametrize(
    ("rows", "width"), [(1, 1), (300, 3), (67, 65), (3, 8191), (2, 20001), (2, 50001)]
)
def test_rows(chip, rows, width):
    x, weight = randn(rows, width, dtype=torch.bfloat16), randn(width, dtype=torch.bfloat16)
    assert_ran(chip, ops.softmax(x, -1))
    assert_ran(chip, ops.rms_norm(x, weight))


@pytest.mark.parametrize("op", vector_ops())
@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (300, 3), (67, 65)])
def test_each_vector_op(chip, op, tokens, width):
    sample = layer_sample(op, Layer(torch.bfloat16, tokens, width, head_size=2 * width))
    for result in replace(sample, trained=0).run():
        assert_ran(chip, result)


@pytest.mark.parametrize("op", [op for op in public_ops() if op not in vector_ops()])
@pytest.mark.parametrize("axis", [-1, -2, 0])
def test_no_load_into_l1_repeats_a_row(chip, op, axis):
    """The gradient of a sum is broadcast in this way."""
    sample = layer_sample(op, Layer(torch.bfloat16, tokens=5, width=64, head_size=32))
    args = sample.arguments(lambda x: x.narrow(axis, 0, 1).expand_as(x) if x.dim() > 1 else x)
    leaves = [x.requires_grad_() for x in args[: min(sample.trained, 2)] if x.is_floating_point()]
    result = OPS[op].call(*args)
    for each in (result, *(torch.autograd.grad(result.sum(), leaves) if leaves else ())):
        assert_ran(chip, each)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_that_is_fused(chip, seed, tmp_path):
    kernel, launches = random_kernel(seed, tmp_path, is_aligned=True)
    with pypto_ops.findings("off"):
        for args in launches:
            kernel(*args)
    assert chip.launches == len(launches)
