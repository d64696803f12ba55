"""Products read a frozen weight from its panels. Zeroing the weight itself shows that they do."""

import pytest
import torch
from support import poisoned
from targets.host.test_products import make_kernel

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.frozen import Packer

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def on_cpu():
    with pypto_ops.target("cpu"):
        yield


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trans_b", [0, 1])
def test_a_users_kernel(dtype, trans_b):
    kernel, packer = make_kernel(FROM_TORCH[dtype], pl.DT_FP32, 0, trans_b), Packer()
    for m, k, n in [(1, 2, 2), (37, 131, 83), (96, 1100, 7), (65, 531, 96)]:
        a, bias = whole(m, k, dtype=dtype), whole(1, n)
        stored = whole(*((n, k) if trans_b else (k, n)), dtype=dtype)
        b = stored.t() if trans_b else stored
        expected, packed, out = a.double() @ b.double() + bias, packer.pack(b), poisoned(m, n)
        stored.zero_()
        with packer.using([packed]):
            kernel(a, stored, bias, out, k)
        assert torch.equal(out.double(), expected), (m, k, n)


@pytest.mark.parametrize("width", [288, 576, 1001])
def test_tiles_that_start_inside_a_panel(width):
    x, weights, packer = whole(300, 270), [whole(width, 270) for _ in range(2)], Packer()
    expected = [x @ weight.t() for weight in weights]
    packed = [packer.pack(weight.t()) for weight in weights]
    for weight, product in zip(weights, expected, strict=True):
        weight.zero_()
        with packer.using(packed):
            assert torch.equal(torch.ops.pypto.linear(x, weight), product)
        assert not torch.ops.pypto.linear(x, weight).any()


def test_other_views_of_a_weight_are_read_where_they_lie():
    weight, packer = whole(64, 64), Packer()
    views = [weight.t(), weight[:, 3:], weight[16:], weight[:48], weight.view(32, 128)]
    with packer.using([packer.pack(weight)]):
        for view in views:
            x = whole(20, view.size(0))
            assert torch.equal(torch.ops.pypto.matmul(x, view), x @ view)
