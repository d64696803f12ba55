"""Programs whose results a rewrite could change. They run on the CPU, and again on the stand-in."""

import contextlib
import math

import pytest
import torch
from inductor.differential import default_device
from support import assert_matches_eager, slow
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close

import pypto_ops

DEVICE = default_device()
sdpa = F.scaled_dot_product_attention


@pytest.fixture(params=["op by op", slow("beside Inductor")])
def each_route(request):
    if request.param == "op by op":
        request.getfixturevalue("op_by_op")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def qkv(queries=9, keys=9, dtype=torch.float32):
    return [randn(2, 2, length, 16, dtype=dtype) for length in (queries, keys, keys)]


def compiled(function, **options):
    return torch.compile(function, backend="pypto", fullgraph=True, **options)


def same_as_eager(function, *args, wrap=lambda function: function):
    """In its results, and in what it leaves in its arguments."""
    theirs, ours = ([x.clone() for x in args] for _ in range(2))
    expected = wrap(function)(*theirs), theirs
    assert_close(
        (wrap(compiled(function))(*ours), ours), expected, atol=1e-4, rtol=1e-4, equal_nan=True
    )


def assert_as_near_as_eager(function, *args, autocast=False):
    exact = function(*(x.cpu().double() for x in args))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        results = function(*args), compiled(function)(*args)
    eager, ours = ((y.cpu() - exact).abs().max() for y in results)
    assert ours <= 2 * eager


def gradients(function, order=1):
    def run(*args):
        args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
        leaves = [x for x in args if x.requires_grad]
        results = [function(*(x.clone() for x in args))]
        for remaining in reversed(range(order)):
            loss = sum((x * x.detach().nan_to_num().sin()).sum() for x in results)
            results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        return results

    return run


def attend(q, k, v, bias=0.0):
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def filled(q, k, v, hidden):
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


def why_left(function, *args):
    return " ".join(reason for _, reason in pypto_ops.explain(function, *args).skipped)


@pytest.mark.usefixtures("each_route")
class TestPrecisionAndRange:
    def test_autocast_leaves_an_fp32_bias_unrounded(self):
        bias = 0.5 * torch.arange(1024.0, device=DEVICE)
        assert_as_near_as_eager(attend, *qkv(keys=1024), bias, autocast=True)

    def test_a_scale_does_not_overflow_the_queries(self):
        q, k, v = qkv()
        scale = torch.tensor(1e10, device=DEVICE)
        same_as_eager(
            lambda q, k, v, s: (q @ k.mT * s).softmax(-1) @ v, q * 1e30, k * 1e-37, v, scale
        )

    def test_a_mask_is_scaled_in_fp32(self):
        def function(q, k, v, bias):
            return (
                (q @ k.mT).to(wide := torch.promote_types(q.dtype, torch.float32)).add(bias) * 0.3
            ).softmax(-1, dtype=wide).to(v.dtype) @ v

        bias = (200 + randn(9, 9)).bfloat16()
        assert_as_near_as_eager(function, *qkv(dtype=torch.bfloat16), bias)

    def test_a_cast_that_rounds_the_scores_is_kept(self):
        assert "rounds to" in why_left(
            lambda q, k, v: (q @ k.mT).half().float().softmax(-1) @ v, *qkv()
        )


@pytest.mark.usefixtures("each_route")
class TestNonFiniteValues:
    def test_a_fill_hides_nan_keys_beside_a_bias(self):
        def function(q, k, v, bias, hidden):
            return (q @ k.mT + bias).masked_fill(hidden, -math.inf).softmax(-1) @ v

        q, k, v = qkv()
        k[:, :, 6:] = math.nan
        same_as_eager(function, q, k, v, randn(9, 9), torch.arange(9, device=DEVICE) >= 6)

    def test_a_row_of_minus_infinity_gives_nan_when_written_out(self):
        bias = torch.zeros(9, 9, device=DEVICE)
        bias[2] = -math.inf
        same_as_eager(attend, *qkv(), bias)

    def test_a_row_that_a_fill_hides_spoils_only_the_gradient_of_v(self):
        hidden = torch.zeros(9, 9, dtype=torch.bool, device=DEVICE)
        hidden[2] = True
        same_as_eager(filled, *qkv(), hidden, wrap=gradients)

    def test_the_bool_mask_of_sdpa_does_not_hide_nan(self):
        q, k, v = qkv()
        k[0, 0, 8] = math.nan
        same_as_eager(lambda *x: sdpa(*x), q, k, v, torch.arange(9, device=DEVICE)[None] < 8)

    @pytest.mark.parametrize("kind", ["sdpa", "fill"])
    def test_a_constant_causal_mask_reads_what_it_hides(self, kind):
        def function(q, k, v):
            shown = torch.ones(300, 300, dtype=torch.bool, device=q.device).tril()
            return sdpa(q, k, v, shown) if kind == "sdpa" else filled(q, k, v, ~shown)

        q, k, v = qkv(300, 300)
        k[0, 0, 290, 3], k[0, 1, 290, 3] = math.nan, math.inf
        v[1, 0, 290, 3], v[1, 1, 290, 3] = math.nan, -math.inf
        same_as_eager(function, q, k, v)

    def test_gelu_of_the_infinities(self):
        """The reference is fp64, since oneDNN's kernel gives NaN at infinity on some CPUs."""

        def function(x, weight, bias):
            return F.gelu(F.linear(x, weight, bias))

        args = randn(9, 16), randn(16, 16), torch.tensor([math.inf, -math.inf] * 8, device=DEVICE)
        exact = function(*(x.cpu().double() for x in args))
        assert_close(compiled(function)(*args).cpu().double(), exact, equal_nan=True)


@pytest.mark.usefixtures("each_route")
class TestStridesAndAliases:
    def test_contiguous_copies_where_it_does_in_eager(self):
        def function(q, k, v):
            heads = plain(q, k, v).transpose(1, 2)
            return heads, heads.contiguous().mul_(2.0)

        same_as_eager(function, *qkv())

    @pytest.mark.parametrize("is_sliced_inside", [False, True])
    def test_a_copy_of_a_written_slice_is_a_copy(self, is_sliced_inside):
        def function(x):
            return (x[:, 8:] if is_sliced_inside else x).add_(1).contiguous().mul_(2)

        def of_a_slice(function):
            return lambda x: function(x if is_sliced_inside else x[:, 8:])

        same_as_eager(function, randn(4, 16), wrap=of_a_slice)

    def test_a_result_has_eagers_strides(self):
        def function(q, k, v):
            return plain(q, k, v).transpose(1, 2)

        assert compiled(function)(*qkv()).stride() == function(*qkv()).stride()

    def test_a_mask_may_change_before_the_backward_pass(self):
        def function(q, k, v, bias):
            result = attend(q, k, v, bias := bias * 2)
            return result + bias.mul_(3).sum()

        same_as_eager(function, *qkv(), randn(9, 9), wrap=gradients)


@pytest.mark.usefixtures("each_route")
class TestDerivativesAndErrors:
    def test_a_tangent_passes_through_attention(self):
        def function(q, k, v, tangent):
            with forward_ad.dual_level():
                q = forward_ad.make_dual(q, tangent)
                return forward_ad.unpack_dual(q + plain(q, k, v)).tangent

        same_as_eager(function, *qkv(), randn(2, 2, 9, 16))

    def test_an_operand_with_no_tangent(self):
        def function(x, tangent, row):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(
                    forward_ad.make_dual(x + 1, tangent).add(row, alpha=2)
                )

        same_as_eager(lambda *args: tuple(function(*args)), *randn(2, 9, 16), randn(16))

    def test_a_tangent_passes_through_a_compiled_function(self):
        def tangent_of(function):
            def run(q, k, v):
                function(q, k, v)
                with forward_ad.dual_level():
                    return forward_ad.unpack_dual(
                        function(forward_ad.make_dual(q, v), k, v)
                    ).tangent

            return run

        same_as_eager(plain, *qkv(), wrap=tangent_of)

    def test_an_overwritten_result_of_sdpa_fails_only_in_the_backward_pass(self):
        def function(q, k, v):
            return sdpa(q, k, v).mul_(2)

        q, k, v = qkv()
        ours = compiled(function)(q.requires_grad_(), k, v)
        assert_close(ours, function(q, k, v))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            ours.sum().backward()

    @pytest.mark.parametrize("extremum", [torch.amax, torch.amin])
    def test_the_gradient_of_an_extremum_finds_its_element(self, extremum):
        def function(x, w):
            y = (x @ w).expand(2, 3, 40, 16).tanh() + 1
            return extremum(y, -1, keepdim=True) - y

        same_as_eager(function, randn(40, 16) / 4, randn(16, 16), wrap=gradients)

    def test_a_second_derivative_after_a_first(self):
        def both(function):
            return lambda *args: [gradients(function, order)(*args) for order in (1, 2)]

        same_as_eager(plain, *(x / 2 for x in qkv()), wrap=both)

    @pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="old torch")
    def test_create_graph_inside_the_function(self):
        def function(q, k, v):
            (slope,) = torch.autograd.grad(plain(q, k, v).square().sum(), q, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), q)[0].detach()

        q, k, v = (x / 2 for x in qkv())
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            ours = compiled(function)(q.requires_grad_(), k, v)
        assert_close(ours, function(q, k, v), atol=1e-4, rtol=1e-4)

    def test_a_second_derivative_of_two_slices_is_right_or_refused(self):
        x, weight = (randn(8, 8).requires_grad_() for _ in range(2))
        a, b = compiled(lambda x: (x @ weight).split(2, 1)[:2])(x)
        c, d = compiled(lambda x: ((y := x @ weight)[:, :2], y[:, 2:4]))(x)
        for total in ((a + b).sum(), (c + d).sum()):
            (slope,) = torch.autograd.grad(total, x, create_graph=True)
            with contextlib.suppress(pypto_ops.LaunchError):
                (ours,) = torch.autograd.grad(slope.sum() + weight.sum(), weight)
                assert ours[0].tolist() == [9] * 4 + [1] * 4

    def test_a_second_derivative_of_dropout_is_refused_and_is_not_zero(self):
        x = randn(9).requires_grad_()
        y = compiled(lambda x: F.dropout(x.exp()))(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_close(slope, y)
        with pytest.raises(pypto_ops.PyptoError, match="no second derivative"):
            torch.autograd.grad(slope.sum() + x.sum(), x)

    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_a_batch_whose_size_depends_on_data(self):
        def function(x, bias, weight, picked):
            rows = picked.nonzero()[:, 0]
            y = attend(x[rows], x[rows], x[rows], bias[rows])
            return F.layer_norm(F.linear(y, weight, weight[0]).relu(), (16,))

        args = randn(4, 2, 9, 16), randn(4, 1, 1, 9), randn(16, 16)
        same_as_eager(function, *args, torch.arange(4, device=DEVICE) < 3)

    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda a, b: torch.addmm(b[0, :5], a, b, beta=0), "size|broadcast|expand"),
            (lambda a, b: torch.addmm(b[0].bfloat16(), a, b), "dtype"),
            (lambda a, b: (a @ b).half().masked_fill(b[0] > 0, -1e9), "overflow"),
        ],
        ids=["dropped addend", "addend's dtype", "fill out of range"],
    )
    def test_what_eager_refuses_is_refused(self, function, message):
        with pytest.raises(RuntimeError, match=message):
            compiled(function)(randn(12, 16), randn(16, 24))

    @pytest.mark.parametrize("dynamic", [None, slow(True)])
    def test_a_temperature_does_not_use_up_the_recompile_limit(self, dynamic):
        def function(q, k, v, heat):
            return (q @ k.mT / heat).softmax(-1) @ v

        ours, args = compiled(function, dynamic=dynamic), qkv()
        for heat in range(12):
            assert_close(ours(*args, heat + 1.5), function(*args, heat + 1.5), atol=1e-4, rtol=1e-4)


class TestFaultsOfInductor:
    def test_a_scale_that_changes_between_calls(self):
        def function(q, k, v, heat):
            return sdpa(q * heat, k, v, scale=heat + 0.125)

        ours, args = compiled(function), qkv()
        for heat in (0.25, 0.5, 0.75, 1.5):
            assert_close(ours(*args, heat), function(*args, heat), atol=1e-4, rtol=1e-4)

    def test_an_operand_whose_sign_is_only_a_flag(self):
        x, w = torch.randn(12, 16, dtype=torch.complex64).to(DEVICE), randn(16, 24)
        ours = compiled(lambda x, w: x @ w)
        for operand in (x.imag, x.conj().imag):
            assert_close(ours(operand, w), operand @ w, atol=1e-4, rtol=1e-4)

    def test_copies_of_arguments_that_are_then_overwritten(self):
        def function(x, y, z):
            before = x.clone()
            x.copy_(y)
            y.copy_(before)
            z[1:] = z[:-1].clone()

        same_as_eager(function, randn(8, 8), randn(8, 8), randn(8, 8))

    def test_copies_of_a_product(self):
        def function(x, y):
            product = x @ y
            shifted = x @ x
            shifted[1:] = shifted[:-1].clone()
            return product.clone(), product.clone(), shifted @ y

        same_as_eager(function, *randn(2, 8, 8))
        first, second, _ = compiled(function)(*randn(2, 8, 8))
        assert first.data_ptr() != second.data_ptr()

    def test_the_backward_pass_does_not_read_an_overwritten_argument(self):
        def function(x, y):
            before = x.clone()
            x.mul_(2)
            return before @ y

        same_as_eager(function, *randn(2, 8, 8), wrap=gradients)

    def test_a_pair_of_casts_rounds(self):
        same_as_eager(lambda x: (x.bfloat16().float() - x) * 1000, randn(8, 8))

    def test_a_cast_rounds_before_a_comparison(self):
        same_as_eager(lambda x: x.half() == x, randn(8, 8))

    def test_a_copy_into_16_bits_rounds(self):
        def function(x):
            narrow = torch.zeros(16, 8, dtype=torch.bfloat16, device=x.device)
            narrow[:8] = x
            return narrow.float()

        same_as_eager(function, randn(8, 8))

    def test_a_step_function_sees_a_rounded_value(self):
        same_as_eager(lambda x: ((x * 3).long(), (x * 5).floor()), 50 * randn(64).bfloat16())

    def test_functions_whose_short_formulas_cancel(self):
        def function(x, y):
            return x // y, x % y, 7 % y, x // 0.1, x.expm1(), x.atanh(), x.acosh()

        x = torch.tensor([1, -0.3, 0.1, 1e-4, 1e-30, 1e30, -7, math.inf] * 4, device=DEVICE)
        ours, eager = (f(x, x[:, None]) for f in (compiled(function), function))
        assert_close(ours, eager, atol=0, rtol=1e-6, equal_nan=True)

    @pytest.mark.parametrize("op", ["index_select", *map(slow, ["index_add", "index_copy"])])
    def test_a_negative_index_is_refused(self, op):
        def function(x, index):
            return getattr(x, op)(0, index, *([] if op == "index_select" else [x[:1] * 2]))

        same_as_eager(function, x := randn(4, 4), index := torch.tensor([3], device=DEVICE))
        with pytest.raises((RuntimeError, IndexError), match="out of"):
            compiled(function)(x, -index)

    def test_an_index_past_the_end_raises_and_does_not_end_the_process(self):
        def function(cache, read, written):
            cache[written] = F.embedding(read, cache) + cache[read] + cache.index_select(0, read)
            return cache.gather(0, read[:, None].expand(-1, 512))

        cache, rows = randn(300, 512), torch.arange(256, device=DEVICE)
        same_as_eager(function, cache, rows + 44, rows)
        for indices in [(rows + 45, rows), (rows, rows + 45)]:
            with pytest.raises((RuntimeError, IndexError), match="out of"):
                compiled(function)(cache, *indices)

    def test_an_argument_that_is_written_by_index_is_not_used_for_scratch(self):
        def function(bank, rows, values):
            bank[rows] = values
            return bank * 2

        same_as_eager(function, randn(8, 8), torch.tensor([1, 3], device=DEVICE), randn(2, 8))

    def test_an_indexed_update_of_a_broadcast_or_from_its_own_rows(self):
        def function(x, order):
            zeros = x.new_zeros(4).expand(4, 4)
            return zeros.index_add(0, order[:2], x[:2]), (y := x.sin()).index_copy(0, order, y)

        same_as_eager(function, randn(4, 4), torch.tensor([2, 0, 3, 1], device=DEVICE))

    @pytest.mark.slow
    def test_indices_of_several_axes_with_symbolic_sizes(self):
        def function(x, i):
            return x[i, :, i], x[:, -i].roll(2, 2), x.gather(-1, i.expand(2, 2, 2))

        ours, i = compiled(function, dynamic=True), torch.tensor([1, 4], device=DEVICE)
        for x in (randn(5, 6, 7), randn(9, 8, 5)):
            assert_close(ours(x, i), function(x, i))
        with pytest.raises((RuntimeError, IndexError), match="out of"):
            ours(randn(9, 8, 4), i)

    def test_a_seed_gives_eagers_random_numbers(self):
        def seeded(function):
            return lambda x: (torch.manual_seed(1), function(x))[1]

        same_as_eager(lambda x: F.dropout(x) + torch.randn_like(x), randn(8, 8), wrap=seeded)

    def test_factors_of_zero(self):
        def function(bad, a, b):
            return bad * 0, torch.addmm(bad, a, b, beta=0)

        same_as_eager(function, randn(1, 4) * math.nan, randn(1, 4), randn(4, 4))

    def test_a_write_through_a_broadcast_that_adds_nothing(self):
        def function(x):
            return x.expand(1, 4).mul_(2) + 1

        same_as_eager(function, torch.tensor([1.0, math.inf, 1e-9, 3.0], device=DEVICE))


def test_tensors_with_no_version_or_no_storage(op_by_op):
    def function(x, w):
        with torch.inference_mode():
            y = (x @ w).add_(1).relu()
        return y, torch.vmap(torch.sum)(x.bfloat16())

    same_as_eager(function, randn(9, 16), randn(16, 16))
    with torch.inference_mode():
        same_as_eager(plain, *qkv())


@pytest.mark.usefixtures("each_route")
@pytest.mark.parametrize("width", [768, 5001])
def test_layer_norm_of_rows_far_from_zero(width):
    x = torch.cat([torch.full((2, width), 1e5 + 0.1), torch.randn(6, width) + 1e4]).to(DEVICE)
    ours = compiled(lambda x: F.layer_norm(x, (width,)), dynamic=False)(x)
    assert not ours[:2].any()
    exact = F.layer_norm(x.cpu().double(), (width,))
    assert_matches_eager(ours, F.layer_norm(x, (width,)), exact)
