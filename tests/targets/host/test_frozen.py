"""Products read a frozen weight from its packed copy.

Zeroing the weight itself shows that they do.
"""

import functools

import pytest
import torch
from inductor.harness import run_python
from support import poisoned, threads
from targets.host.test_products import make_kernel
from targets.host.tiles import whole

import pypto_ops
import pypto_ops.language as pl
from pypto_ops.planning.policy.cpu import CpuPolicy
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.frozen import Packer
from pypto_ops.targets.host.toolchain import uses_amx

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
needs_amx = pytest.mark.skipif(not uses_amx(pl.DT_FP32), reason="needs AMX")


@pytest.fixture(autouse=True)
def on_cpu():
    with pypto_ops.target("cpu"), threads(2):
        yield


# Long sums of these stay exact in the 16-bit dtypes.
small = functools.partial(whole, most=2)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trans_b", [0, 1])
def test_a_users_kernel(dtype, trans_b):
    kernel, packer = make_kernel(FROM_TORCH[dtype], pl.DT_FP32, 0, trans_b), Packer()
    for m, k, n in [(1, 2, 2), (37, 131, 83), (96, 1100, 7), (65, 531, 96)]:
        a, bias = small(m, k, dtype=dtype), small(1, n)
        stored = small(*((n, k) if trans_b else (k, n)), dtype=dtype)
        b = stored.t() if trans_b else stored
        expected, packed, out = a.double() @ b.double() + bias, packer.pack(b), poisoned(m, n)
        stored.zero_()
        with packer.using([packed]):
            kernel(a, stored, bias, out, k)
        assert torch.equal(out.double(), expected), (m, k, n)


@pytest.mark.parametrize("width", [288, 576, 1001])
def test_tiles_that_start_inside_a_panel(width):
    x, weights, packer = small(300, 270), [small(width, 270) for _ in range(2)], Packer()
    expected = [x @ weight.t() for weight in weights]
    packed = [packer.pack(weight.t()) for weight in weights]
    for weight, product in zip(weights, expected, strict=True):
        weight.zero_()
        with packer.using(packed):
            assert torch.equal(torch.ops.pypto.linear(x, weight), product)
        assert not torch.ops.pypto.linear(x, weight).any()


@pytest.mark.usefixtures("poisoned_allocations", "fresh_plans")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(9, 130, 144), (17, 4500, 80), (101, 1301, 304)])
def test_an_epilogue_gets_both_halves_of_a_tile(dtype, m, k, n):
    """The depths end inside a piece of a panel, and the last two take several passes."""
    x, weight, bias = (small(*shape, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    expected, packer = (x.double() @ weight.double().t() + bias).relu().to(dtype), Packer()
    packed = packer.pack(weight.t())
    weight.zero_()
    with packer.using([packed]):
        for _ in range(3):  # run, recorded and played back
            assert torch.equal(torch.ops.pypto.linear(x, weight, bias, "relu"), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("instruction_set")
def test_that_epilogue_with_each_instruction_set():
    """A process builds the library's kernels for only one."""
    run_python("-m", "pytest", f"{__file__}::test_an_epilogue_gets_both_halves_of_a_tile")


@needs_amx
@pytest.mark.usefixtures("poisoned_allocations", "fresh_plans")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("tile_n", [144, 256])
def test_strips_for_amx(dtype, trans_b, tile_n, monkeypatch):
    """A tile of 144 starts in the middle of a strip, and the second depth takes several passes."""
    monkeypatch.setattr(CpuPolicy, "gemm_tile", lambda _, plan, problem: (256, tile_n, problem.k))
    for m, k, n in [(97, 131, 3 * tile_n - 7), (250, 3105, 2 * tile_n)]:
        a, packer = small(m, k, dtype=dtype), Packer()
        b = small(n, k, dtype=dtype).t() if trans_b else small(k, n, dtype=dtype)
        expected, packed = (a.double() @ b.double()).to(dtype), packer.pack(b, for_amx=True)
        b.zero_()
        with packer.using([packed]):
            for _ in range(3):  # run, recorded and played back
                assert torch.equal(torch.ops.pypto.matmul(a, b), expected)
            assert torch.equal(torch.ops.pypto.linear(a, b.t(), a.new_zeros(n)), expected)


@needs_amx
@pytest.mark.parametrize("side", [0, 1])
def test_strips_are_passed_over_for_an_infinity(side):
    x, weight = operands = small(128, 1000), small(512, 1000)
    operands[side][100, 900] = float("inf")
    packer, expected = Packer(), (x.double() @ weight.double().t()).float()
    with packer.using([packer.pack(weight.t(), for_amx=True)]):
        ours = torch.ops.pypto.linear(x, weight)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@needs_amx
@pytest.mark.parametrize("first", [0, 16])
def test_a_recording_is_for_one_form_of_a_weight(first):
    a, b = small(100, 200, dtype=torch.bfloat16), small(200, 250, dtype=torch.bfloat16)
    packer, expected = Packer(), (a.double() @ b[:, first:].double()).bfloat16()
    for for_amx in (True, True, True, False):
        with packer.using([packer.pack(b, for_amx)]):
            assert torch.equal(torch.ops.pypto.matmul(a, b[:, first:]), expected)


def test_other_views_of_a_weight_are_read_where_they_lie():
    weight, packer = small(64, 64), Packer()
    views = [weight.t(), weight[:, 3:], weight[16:], weight[:48], weight.view(32, 128)]
    with packer.using([packer.pack(weight)]):
        for view in views:
            x = small(20, view.size(0))
            assert torch.equal(torch.ops.pypto.matmul(x, view), x @ view)
