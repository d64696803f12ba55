import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    LAYOUTS,
    check_gradients,
    check_npu_peers,
    gradients,
    opcheck,
    with_grad,
)
from support import check_op, randn, slow, threads
from torch.nn.attention import SDPBackend, sdpa_kernel

import pypto_ops
from pypto_ops.planning.policy.ascend import AscendPolicy
from pypto_ops.planning.policy.base import Policy

pytestmark = pytest.mark.usefixtures("each_device")
attention = torch.ops.pypto.attention
forward = torch.ops.pypto._attention_forward
backward = torch.ops.pypto._attention_backward
aten_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def sdpa(q, k, v, mask=None, is_causal=False, scale=None):
    if is_causal and mask is not None:  # SDPA's math backend refuses the two together
        visible = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril()
        mask = mask & visible if mask.dtype is torch.bool else mask.where(visible, -math.inf)
        is_causal = False
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    # PyTorch's fused CUDA kernels raise on these masks.
    is_odd = mask is not None and (mask.size(-1) == 1 or mask.dtype not in (q.dtype, torch.bool))
    with sdpa_kernel(SDPBackend.MATH) if q.is_cuda and is_odd else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )


def operands(queries, keys, dtype=FP32, *, heads=(2, 2), size=24, value_size=None, batches=2):
    return (
        randn(batches, heads[0], queries, size, dtype=dtype),
        randn(batches, heads[1], keys, size, dtype=dtype),
        randn(batches, heads[1], keys, value_size or size, dtype=dtype),
    )


def check(*args):
    check_op(attention, sdpa, *args)
    check_gradients(attention, sdpa, *args)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(5, 3), (128, 128), (129, 385), (386, 131), (2, 257)])
def test_lengths(queries, keys, is_causal):
    check(*operands(queries, keys), None, is_causal)


@pytest.mark.parametrize("queries, keys, is_causal", [(650, 650, True), (390, 5000, False)])
def test_long_sequences(queries, keys, is_causal):
    """A CPU takes larger causal blocks, and has more blocks of keys than it keeps packed."""
    check(*operands(queries, keys, batches=1), None, is_causal)


@pytest.mark.parametrize(
    "dtype, size, value_size",
    [
        (FP32, 1, 3),
        (FP32, 64, 17),
        slow(FP32, 127, 80),
        (BF16, 33, 64),
        (FP16, 129, 256),
        slow(FP16, 255, 256),
        slow(FP32, 256, 129),
        slow(BF16, 128, 128),
        slow(BF16, 7, 200),
        slow(FP16, 64, 64),
        slow(FP16, 96, 65),
    ],
)
def test_head_sizes(dtype, size, value_size):
    check(*operands(197, 261, dtype, size=size, value_size=value_size), None, True)


@pytest.mark.parametrize("scale", [1.0, -0.3, 1e-9, 40.0])
def test_scale(scale):
    check(*operands(70, 300), None, False, scale)


def test_a_scale_of_zero_averages_the_visible_values():
    q, k, v = operands(140, 140)
    means = v.cumsum(2) / torch.arange(1, 141)[:, None]
    torch.testing.assert_close(attention(q, k, v, is_causal=True, scale=0.0), means)


@pytest.mark.parametrize("heads", [(6, 2), (3, 1)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_heads(heads, is_causal):
    check(*operands(150, 170, heads=heads), None, is_causal)


@pytest.mark.parametrize("heads", [(2, 2), (6, 2), slow((130, 1))])
@pytest.mark.parametrize("mask_heads", [None, "one", "all"])
def test_decode(heads, mask_heads):
    mask = mask_heads and randn(2, heads[0] if mask_heads == "all" else 1, 1, 300)
    check(*operands(1, 300, heads=heads), mask)


def test_one_causal_query_sees_only_the_first_key():
    q, k, v = operands(1, 200, heads=(4, 2))
    assert torch.equal(attention(q, k, v, is_causal=True), v[:, :, :1].repeat_interleave(2, 1))


MASK_SHAPES = [
    (2, 4, 131, 150),
    (1, 4, 131, 150),
    (2, 1, 131, 150),
    (2, 1, 1, 150),
    (4, 1, 150),
    (131, 150),
    (150,),
]


@pytest.mark.parametrize("shape", MASK_SHAPES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_additive_masks(shape, is_causal):
    check(*operands(131, 150, heads=(4, 2)), randn(*shape), is_causal)


@pytest.mark.parametrize("shape", [*MASK_SHAPES, (2, 1, 131, 1), ()])
@pytest.mark.parametrize("is_causal", [False, True])
def test_boolean_masks(shape, is_causal):
    check(*operands(131, 150, heads=(4, 2)), torch.rand(shape) < 0.7, is_causal)


@pytest.mark.parametrize("shape", [(2, 1, 131, 1), (1,), ()])
def test_a_mask_that_is_constant_along_the_keys_has_no_gradient(shape):
    args = (*operands(131, 150), randn(*shape))
    check_op(attention, sdpa, *args)
    assert torch.equal(gradients(attention, args, [randn(2, 2, 131, 24)])[3], torch.zeros(shape))


@pytest.mark.parametrize(
    "dtype, mask_dtype, size",
    [(BF16, BF16, 24), slow(BF16, FP32, 128), slow(FP16, FP16, 200), slow(FP16, torch.bool, 128)],
)
@pytest.mark.parametrize("shape", [(2, 131, 150), (2, 1, 1, 150)])
def test_masks_with_narrow_operands(dtype, mask_dtype, size, shape):
    check(*operands(131, 150, dtype, size=size), randn(*shape).relu().to(mask_dtype))


def hidden_rows():
    """Some rows see nothing at all, and others nothing in their first or last block."""
    visible = torch.rand(2, 1, 140, 300) < 0.8
    visible[:, :, [0, 77, 139]] = False
    visible[0, :, 20:30, :200] = False
    visible[1, :, 20:30, 100:] = False
    return visible


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_see_no_key_give_zeros(additive):
    mask = hidden_rows().float().log() if additive else hidden_rows()
    args = (*operands(140, 300), mask)
    check(*args)
    assert not attention(*args)[:, :, [0, 77, 139]].any()


@pytest.mark.parametrize("value", [-1e9, torch.finfo(FP32).min])
def test_rows_under_a_finite_mask_have_the_gradients_of_a_plain_softmax(value):
    args = (*operands(140, 300), torch.where(hidden_rows(), 0, value))
    seeds = [randn(2, 2, 140, 24)]
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(attention(*args), sdpa(*args))
        torch.testing.assert_close(gradients(attention, args, seeds), gradients(sdpa, args, seeds))


def test_a_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands(140, 140)
    k[0, 1, 60, 3] = math.nan
    expected = torch.zeros(2, 2, 140, 24, dtype=torch.bool)
    expected[0, 1, 60:] = True
    assert torch.equal(attention(q, k, v, is_causal=True).isnan(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_change_the_result(layout):
    args = [layout(x) for x in (*operands(131, 150), randn(2, 1, 131, 150))]
    seed = layout(randn(2, 2, 131, 24))
    dense = [x.contiguous() for x in args]
    exactly = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    exactly(attention(*args), attention(*dense))
    exactly(gradients(attention, args, [seed]), gradients(attention, dense, [seed.contiguous()]))


@pytest.mark.parametrize("size", [24, 64])
def test_the_gradient_of_a_sum(size):
    inputs = operands(131, 150, size=size)
    check_gradients(attention, sdpa, *inputs, seed=lambda out: torch.ones(()).expand_as(out))


def aten_calls(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events() if event.name.startswith("aten::")}


def test_slices_of_a_fused_projection_are_read_in_place():
    for _ in range(2):  # the second call replays the first one's plan, on other data
        q, k, v = randn(2, 131, 3, 4, 24).permute(2, 0, 3, 1, 4)
        check(q, k, v, None, True)
    out, logsumexp = forward(q, k, v, None, True, None)
    calls = aten_calls(lambda: attention(q, k, v, scale=0.5))
    calls |= aten_calls(lambda: backward(out, q, k, v, out, logsumexp, None, True, None))
    assert "aten::empty" in calls
    assert not calls & {"aten::copy_", "aten::mm", "aten::bmm", "aten::mul", "aten::sum"}


def test_one_tensor_as_every_operand():
    for _ in range(2):
        x = randn(1, 2, 40, 24)
        check_op(lambda x: attention(x, x, x), lambda x: sdpa(x, x, x), x)
        check_op(attention, sdpa, *operands(40, 40, batches=1))


@pytest.mark.cpu_only
def test_the_private_pair_mirrors_aten():
    q, k, v = operands(140, 300)
    mask = hidden_rows().float().log()
    ours, theirs = forward(q, k, v, mask, False, None), aten_forward(q, k, v, attn_mask=mask)
    torch.testing.assert_close(ours, theirs)
    assert ours[0].transpose(1, 2).is_contiguous()

    seed = torch.randn_like(ours[0])
    *grads, dmask = backward(seed, q, k, v, *theirs, mask, False, None)
    torch.testing.assert_close(grads, gradients(lambda *x: sdpa(*x, mask), (q, k, v), [seed]))
    assert all(grad.transpose(1, 2).is_contiguous() for grad in grads)
    assert dmask.shape == (0,)


@pytest.mark.parametrize("axis", ["batches", "heads", "queries", "keys", "size", "value_size"])
def test_empty_axes(axis):
    n = {"batches": 2, "heads": 2, "queries": 5, "keys": 7, "size": 8, "value_size": 4} | {axis: 0}
    q = randn(n["batches"], n["heads"], n["queries"], n["size"])
    k = randn(n["batches"], n["heads"], n["keys"], n["size"])
    v = randn(n["batches"], n["heads"], n["keys"], n["value_size"])
    args = (q, k, v, randn(n["queries"], n["keys"]))

    def plain(q, k, v, mask):
        return (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v

    seeds = [torch.randn_like(plain(*args))]
    torch.testing.assert_close(attention(*args), plain(*args))
    torch.testing.assert_close(gradients(attention, args, seeds), gradients(plain, args, seeds))


@pytest.mark.parametrize("mask_shape", [(600,), (600, 1)])
@pytest.mark.cpu_only
def test_memory_is_linear_in_the_sequence(mask_shape):
    args = (*operands(600, 600, heads=(1, 1), batches=1), randn(*mask_shape))
    seeds = [randn(1, 1, 600, 24)]
    with torch.profiler.profile(profile_memory=True) as profile:
        gradients(attention, args, seeds)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 128 * 600 * 4


@pytest.mark.cpu_only
def test_results_do_not_depend_on_the_thread_count():
    args, seeds = (*operands(300, 300, heads=(3, 1)), randn(300)), [randn(2, 3, 300, 24)]
    results = []
    for count in (1, 5):
        with threads(count):
            results.append((attention(*args), gradients(attention, args, seeds)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.cpu_only
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("split, lag", [(1, 0), (0, 0), slow(0, 1)])
def test_the_keys_of_other_targets_are_right_on_the_chip(monkeypatch, split, lag):
    """By itself `sim` runs the 950's keys, which have `Split=1` and a lag."""
    key = {"Tile": 128 if split else 64, "Split": split, "Lag": lag}
    monkeypatch.setattr(Policy, "attention_key", lambda *_: key)
    monkeypatch.setattr(AscendPolicy, "forward_attention_key", lambda *_: {})
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(*operands(135, 270, BF16, batches=1), None, True)


@pytest.mark.parametrize("mask", [None, "bool", "float"])
def test_opcheck(mask):
    mask = mask and (randn(9, 11) if mask == "float" else randn(9, 11) > 0)
    q, k, v = operands(9, 11, heads=(4, 2), value_size=8)
    opcheck(forward.default, q, k, v, mask, True, 0.5)
    torch.library.opcheck(attention.default, with_grad(q, k, v, mask))


@pytest.mark.parametrize("shape", [(9, 11), (2, 1, 1, 11), (9, 1)])
def test_opcheck_of_the_backward_op(shape):
    q, k, v, mask = *operands(9, 11), randn(*shape)
    out, logsumexp = forward(q, k, v, mask, False, None)
    args = (out + 1, q, k, v, out, logsumexp, mask, False, None, True)
    torch.library.opcheck(backward.default, args)
    fake = backward(*(x.to("meta") if torch.is_tensor(x) else x for x in args))
    assert [x.stride() for x in fake] == [x.stride() for x in backward(*args)]


def test_one_compiled_graph_serves_every_length():
    compiled = torch.compile(
        lambda *x: attention(*x), backend="aot_eager", fullgraph=True, dynamic=True
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in [(9, 11), (140, 33)]:
            args = (*operands(queries, keys, heads=(6, 3)), randn(queries, keys))
            check_gradients(compiled, sdpa, *args)


@pytest.mark.cpu_only
def test_autocast():
    args = (*operands(40, 50), randn(40, 50))
    seeds = [randn(2, 2, 40, 24, dtype=BF16)]
    narrow = [x.to(BF16) for x in args]
    with torch.autocast("cpu", dtype=BF16):
        out, grads = attention(*args), gradients(attention, args, seeds)
    torch.testing.assert_close(out, attention(*narrow), rtol=0, atol=0)
    expected = [grad.float() for grad in gradients(attention, narrow, seeds)]
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dims, mask_shape",
    [
        ((0, 0, 0, None), (9, 11)),
        ((0, 0, 0, None), (2, 1, 9, 11)),
        ((0, 0, 0, 0), (3, 2, 1, 9, 11)),
        ((0, 0, 0, 1), (9, 3, 11)),
        ((0, None, None, None), (11,)),
        ((None, None, None, 0), (3, 11)),
    ],
)
def test_vmap_is_a_loop_over_samples(dims, mask_shape):
    stacked = [
        torch.stack(samples) for samples in zip(*(operands(9, 11) for _ in range(3)), strict=True)
    ]
    args = [x[0] if dim is None else x for x, dim in zip(stacked, dims, strict=False)]
    args.append(randn(*mask_shape))

    def looped(*args):
        pairs = list(zip(args, dims, strict=True))
        samples = [[x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(3)]
        return torch.stack([attention(*sample) for sample in samples])

    mapped, seeds = torch.vmap(attention, dims), [randn(3, 2, 2, 9, 24)]
    assert torch.equal(mapped(*args), looped(*args))
    torch.testing.assert_close(gradients(mapped, args, seeds), gradients(looped, args, seeds))


def test_a_second_derivative_is_refused():
    q, k, v = with_grad(*operands(9, 11))
    (dq,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(pypto_ops.LaunchError, match="no derivative"):
        dq.sum().backward()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"q": randn(2, 9, 8)}, r"q as \[B, H, S, D\].*got \[2, 9, 8\]"),
        ({"q": randn(3, 4, 9, 8)}, "needs q as"),
        ({"k": randn(2, 2, 11, 7)}, "needs q as"),
        ({"v": randn(2, 2, 12, 8)}, "needs q as"),
        ({"q": randn(2, 3, 9, 8)}, "cannot share 2 heads of k and v among 3"),
        ({"v": randn(2, 2, 11, 257)}, "at most 256 elements, but q has 8 and v has 257"),
        ({"k": randn(2, 2, 11, 8, dtype=BF16)}, "k is torch.bfloat16"),
        ({"mask": randn(9, 11).long()}, "bool, fp32 or torch.float32 like q, got torch.int64"),
        ({"mask": randn(11, 9)}, r"cannot broadcast the mask \[11, 9\] to \[2, 4, 9, 11\]"),
        ({"mask": randn(1, 2, 4, 9, 11)}, "cannot broadcast the mask"),
    ],
)
def test_bad_operands(change, message):
    args = dict(zip("qkv", operands(9, 11, heads=(4, 2), size=8), strict=True)) | change
    with pytest.raises(pypto_ops.LaunchError, match=message):
        attention(**args)


def test_bad_operands_of_the_backward_op():
    q, k, v = operands(9, 11)
    out, logsumexp = forward(q, k, v, None, False, None)
    with pytest.raises(pypto_ops.LaunchError, match=r"logsumexp as fp32 \[2, 2, 9\]"):
        backward(out, q, k, v, out, logsumexp[..., :5], None, False, None)
    with pytest.raises(pypto_ops.LaunchError, match="only an additive mask"):
        backward(out, q, k, v, out, logsumexp, randn(9, 11) > 0, False, None, True)


@pytest.mark.parametrize(
    "dtype, size, mask_shape", [(BF16, 24, (131, 131)), slow(FP32, 127, (1, 131))]
)
@pytest.mark.cpu_only
def test_the_sanitizer_finds_nothing(dtype, size, mask_shape):
    """There are more jobs than the simulated chip has cores, so tiles and flags are used again."""
    q, k, v = operands(131, 131, dtype, heads=(8, 8), size=size)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(q, k, v, randn(*mask_shape, dtype=dtype), True)


@pytest.mark.cpu_only
def test_the_npu_peers():
    def attend(q, k, v, heads, input_layout, scale, **band):
        assert (heads, input_layout) == (q.size(1), "BNSD")
        mask = None
        if band:
            assert band["sparse_mode"] == 4 and band["atten_mask"].shape == (2048, 2048)
            mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool)
            mask = mask.triu(-band["pre_tockens"]).tril(band["next_tockens"])
        return [sdpa(q, k, v, mask, scale=scale)]

    check_npu_peers(
        "attention",
        npu_fusion_attention=lambda *qkv, head_num, **rest: attend(*qkv, head_num, **rest),
        npu_fused_infer_attention_score=lambda *qkv, num_heads, **rest: attend(
            *qkv, num_heads, **rest
        ),
    )
