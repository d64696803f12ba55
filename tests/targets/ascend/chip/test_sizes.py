"""The library at awkward sizes, which reach other tails and plans than the selftest's do."""

from dataclasses import replace

import pytest
import torch
from support import randn

from pypto_ops.registry.samples import Layer, layer_sample, vector_ops

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned_allocations")]
ops = torch.ops.pypto


def assert_ran(chip, result):
    """The `chip` fixture has compared each launch with sim."""
    assert chip.launches and result.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 576, 193), (15, 7, 3), (17, 1030, 9), (259, 65, 263)]
)
def test_products(chip, dtype, m, k, n):
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
    assert_ran(chip, ops.linear(x, weight, bias, "silu"))
    assert_ran(chip, ops.matmul(x.T.contiguous().T, weight.T.contiguous()))


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 1, 64), (1, 37, 64), (1, 1201, 64), (3, 131, 64), (133, 133, 64), (19, 19, 40)],
)
def test_attention(chip, queries, keys, width):
    q = randn(1, 6, queries, width, dtype=torch.bfloat16)
    k, v = (randn(1, 2, keys, width, dtype=torch.bfloat16) for _ in range(2))
    assert_ran(chip, ops.attention(q, k, v, None, queries == keys))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (300, 3), (67, 65), (2, 20001)])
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
