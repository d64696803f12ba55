"""Matrix products and the adds around them."""

import pytest
import torch
from inductor.harness import assert_same_results, check
from support import FLOATS, randn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("each_device")
M, K, N = 37, 45, 70


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_with_bias_and_residual(dtype):
    args = (randn(*shape, dtype=dtype) for shape in [(3, M, K), (N, K), (N,), (3, M, N)])
    check(lambda x, w, b, r: F.linear(x, w, b) + r, *args)


def test_mm_and_bmm_alone():
    check(torch.mm, randn(300, K), randn(K, 270))
    check(torch.bmm, randn(3, M, K), randn(3, K, N))


@pytest.mark.parametrize("shape", [(), (1,), (N,), (M, 1), (1, N), (M, N)])
def test_addmm_broadcasts_its_addend(shape):
    check(torch.addmm, randn(*shape), randn(M, K), randn(K, N))


@pytest.mark.parametrize(("alpha", "beta"), [(2, 1), (1, -0.5), (1e-9, 1e-9)])
def test_alpha_and_beta(alpha, beta):
    def both(c, a, b):
        scales = {"alpha": alpha, "beta": beta}
        return torch.addmm(c, a[0], b[0], **scales), torch.baddbmm(c, a, b, **scales)

    check(both, randn(M, 1), randn(2, M, K), randn(2, K, N), kernels=2)


def test_beta_zero_ignores_the_addend():
    addend, a, b = torch.full((N,), float("nan")), randn(M, K), randn(K, N)
    compiled = torch.compile(lambda c, a, b: torch.addmm(c, a, b, beta=0), backend="pypto")
    assert_same_results(compiled(addend, a, b), torch.mm, a, b)


@pytest.mark.parametrize("shape", [(2, 1, 1), (M, N), (2, 1, N), (1, 1, 1, N), (4, 2, M, N)])
def test_an_add_after_a_reshape(shape):
    """The last two raise the result's rank, and the very last its size."""
    check(lambda x, w, c: c - x @ w, randn(2, M, K), randn(K, N), randn(*shape))


def test_a_mask_broadcast_over_heads():
    q, k, mask = randn(2, 3, M, K), randn(2, 3, K, N), randn(2, 1, M, N)
    check(lambda q, k, mask: torch.add(mask, q @ k, alpha=0.25), q, k, mask)


def test_a_cast_between_the_product_and_the_add():
    a, b = randn(M, K, dtype=torch.bfloat16), randn(K, N, dtype=torch.bfloat16)
    check(lambda a, b, c: (a @ b).to(c.dtype) + c, a, b, randn(N))


def test_one_tensor_in_every_role():
    check(lambda x: torch.addmm(x, x, x) + x, randn(M, M))


def test_an_input_is_updated_in_place():
    a, b, c = randn(M, K), randn(K, N), randn(M, N)
    expected = c + a @ b
    torch.compile(lambda a, b, c: c.addmm_(a, b), backend="pypto")(a, b, c)
    torch.testing.assert_close(c, expected)


LAYOUTS = {
    "slice of a fused qkv": lambda: (randn(2, M, 3 * K)[..., K : 2 * K], randn(N, K)),
    "axes that do not collapse": lambda: (randn(M, 2, K).transpose(0, 1), randn(N, K)),
    "strided weight": lambda: (randn(2, M, K), randn(2 * N, 2 * K)[::2, ::2]),
    "broadcast rows": lambda: (randn(K).expand(M, K), randn(N, K)),
    "one value": lambda: (randn().expand(M, K), randn(N, K)),
    "transposed": lambda: (randn(K, M).t(), randn(K, N).t()),
    "one row": lambda: (randn(1, K), randn(N, K)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    check(F.linear, *LAYOUTS[layout](), randn(2 * N)[::2])


def test_a_transposed_residual():
    check(lambda a, b, r: a @ b + r, randn(M, K), randn(K, N), randn(N, M).t())
    check(lambda a, b, r: r + a @ b, randn(M, K), randn(K, N), randn(N, M).t())


def test_an_operand_that_inductor_may_lay_out_as_it_likes():
    check(lambda a, b: a.t().sin().contiguous() @ b + 1, randn(K, M), randn(K, N))


@pytest.mark.parametrize(("m", "k", "n"), [(0, K, N), (M, 0, N), (M, K, 0)])
def test_empty_axes(m, k, n):
    args = randn(n), randn(m, k), randn(k, n)
    assert torch.equal(torch.compile(torch.addmm, backend="pypto")(*args), torch.addmm(*args))


@pytest.mark.cpu_only  # a GPU has no product of int64
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_other_dtypes_are_left_to_inductor(dtype):
    a = torch.arange(16).reshape(4, 4).to(dtype)
    assert torch.equal(torch.compile(torch.mm, backend="pypto")(a, a), a @ a)
