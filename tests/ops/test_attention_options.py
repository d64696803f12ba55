"""Windows, soft caps, sinks and dropout."""

import math

import pytest
import torch
from op_checks import assert_all_match, check_gradients, check_outputs, gradients
from support import randn, slow, to_double

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
attention = torch.ops.pypto.attention
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
MANY_HEADS = (32, 8)


def eager(q, k, v, mask=None, sinks=None, *, kept=None, **options):
    """Written apart from the op's own reference, by positions."""
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q @ k.mT * q.size(3) ** -0.5
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    query, key = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
    ahead, (left, right) = key - query - k.size(2) + q.size(2), options.get("window_size", (-1, -1))
    visible = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    visible = visible & (key <= query) if options.get("is_causal") else visible
    if mask is not None and mask.dtype is torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    scores = scores.where(visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    has_scores = scores.isfinite().any(-1, keepdim=True)
    probs = (scores.where(has_scores, 0).softmax(-1) * has_scores)[..., : k.size(2)].to(q.dtype)
    return (probs if kept is None else probs * kept / (1 - options["dropout_p"])) @ v


def operands(queries, keys, dtype=FP32, *, heads=(4, 2), size=24, batches=2):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [randn(batches, *shape, size, dtype=dtype) for shape in shapes]


def check(q, k, v, mask=None, sinks=None, **options):
    def ours(q, k, v, mask, sinks):
        return attention(q, k, v, mask, sinks=sinks, **options)

    for checker in (check_outputs, check_gradients):
        checker(ours, lambda *args: eager(*args, **options), q, k, v, mask, sinks)


def many_sinks(dtype=FP32):
    """Each has one gradient. Among a few, or with one far the largest, eager is closer by luck."""
    return torch.rand(MANY_HEADS[0]).to(dtype)


@pytest.mark.parametrize("window", [(-1, 0), (40, 0), (1, 1), (130, 17), (5, -1), (-1, 200)])
@pytest.mark.parametrize("queries, keys", [(300, 300), (70, 413), (413, 70), (1, 300), (2, 9)])
def test_windows(queries, keys, window):
    check(*operands(queries, keys), window_size=window)


def test_a_window_of_one_key_gives_its_value():
    q, k, v = operands(70, 200, heads=(2, 2))
    assert torch.equal(attention(q, k, v, window_size=(0, 0)), v[:, :, -70:])


@pytest.mark.parametrize("queries, keys", [(200, 200), (150, 170), (1, 100), (9, 300)])
def test_a_window_and_is_causal_both_hide(queries, keys):
    check(*operands(queries, keys), is_causal=True, window_size=(60, 3))


@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("kind", ["bool", "added", slow("added to keys")])
def test_every_option_with_a_mask(queries, kind):
    added = randn(2, 1, queries, 300)
    mask = {"bool": added > -1, "added": added, "added to keys": added[:, :, :1]}[kind]
    args = *operands(queries, 300, heads=MANY_HEADS), mask, many_sinks()
    check(*args, window_size=(100, 5), softcap=2.0)


@pytest.mark.parametrize("softcap", [0.5, 3.0, 50.0, 1e6])
def test_soft_caps(softcap):
    check(*operands(150, 170), is_causal=True, softcap=softcap)


@pytest.mark.parametrize("queries, keys", [(150, 170), (170, 30), (1, 300)])
def test_sinks(queries, keys):
    sinks = 4 + many_sinks()
    sinks[:2] = torch.tensor([-3.0, -math.inf])
    check(*operands(queries, keys, heads=MANY_HEADS), None, sinks, window_size=(-1, 0))


@pytest.mark.parametrize(
    "dtype, size", [slow(BF16, 64), slow(FP16, 100), slow(FP32, 127), slow(BF16, 256)]
)
def test_dtypes_and_head_sizes(dtype, size):
    args = (
        *operands(197, 261, dtype, size=size, heads=MANY_HEADS, batches=1),
        randn(197, 261, dtype=dtype),
    )
    check(*args, many_sinks(dtype), window_size=(150, 0), softcap=5.0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("queries, keys", [(200, 300), (1, 2000)])
def test_the_sanitizer_finds_nothing(queries, keys):
    """One query's keys are split between cores, and its sink must count once."""
    q, k, v = operands(queries, keys, heads=(32, 8 if queries > 1 else 1), batches=1)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        check(q, k, v, None, many_sinks(), window_size=(keys // 2, 0), softcap=3.0)


def kept_by(seed, shape, dropout_p):
    """With equal scores, and unit vectors for values, the output shows each choice."""
    q, k = torch.zeros(*shape[:3], 1), torch.zeros(*shape[:2], shape[3], 1)
    units, kept = torch.eye(shape[3]).expand(*shape[:2], -1, -1), []
    for v in units.split(64, -1):
        torch.manual_seed(seed)
        kept.append(attention(q, k, v, dropout_p=dropout_p) > 0)
    return torch.cat(kept, -1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "target, queries", [("cpu", 1), ("cpu", 150), slow("sim", 150), slow("triton", 3)]
)
def test_dropout_makes_the_same_choices_on_each_target_and_backward(queries, target):
    args = *operands(queries, 170, heads=MANY_HEADS), randn(queries, 170), many_sinks()
    options = {"dropout_p": 0.3, "window_size": (140, 0), "softcap": 4.0}
    kept = kept_by(7, (2, 32, queries, 170), 0.3)

    def ours(q, k, v, mask, sinks):
        torch.manual_seed(7)
        return attention(q, k, v, mask, sinks=sinks, **options)

    def reference(*args):
        return eager(*args, kept=kept, **options)

    seeds = [randn(2, 32, queries, 24)]
    runs = [(ours, args), (reference, args), (reference, [*map(to_double, args)])]
    with pypto_ops.target(target):
        assert_all_match(*([f(*given), *gradients(f, given, seeds)] for f, given in runs))


def test_dropouts_choices_are_independent():
    kept = kept_by(0, (2, 4, 256, 256), 0.25).double()
    assert abs(kept.mean() - 0.75) < 4 * math.sqrt(0.1875 / kept.numel())
    centred = (kept - 0.75) / math.sqrt(0.1875)
    others = [centred.roll(step, axis) for axis in range(4) for step in (1, 3, 127)]
    others += [centred.mT, centred.roll((1, 1), (2, 3)), centred.roll((1, -1), (2, 3))]
    others.append((kept_by(1, kept.shape, 0.25).double() - 0.75) / math.sqrt(0.1875))
    limit = 5 / math.sqrt(kept.numel() / 2)
    # A transpose shares the diagonal, which is one element in 256.
    assert all(abs((centred * other).mean()) < limit + 1 / 256 for other in others)


def test_each_call_drops_anew_and_a_probability_of_one_drops_all():
    q, k, v = operands(40, 50)
    first, second = (attention(q, k, v, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)
    assert not attention(q, k, v, dropout_p=1.0).any()


def test_dropout_survives_checkpointing_and_compiling():
    args, seeds = operands(40, 50), [randn(2, 4, 40, 24)]

    def dropped(*args):
        return attention(*args, dropout_p=0.5)

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(dropped, *args, use_reentrant=False)

    results = []
    for function in (dropped, checkpointed, torch.compile(dropped, backend="aot_eager")):
        torch.manual_seed(3)
        results.append(gradients(function, args, seeds))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_options_pass_through_autocast_vmap_and_export():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, sinks):
            return attention(q, k, v, window_size=(5, 0), softcap=2.0, sinks=sinks)

    args, attend = (*operands(9, 11), randn(4)), Attend()
    assert torch.equal(torch.export.export(attend, args).module()(*args), attend(*args))
    assert torch.equal(torch.vmap(attend)(*(x[None] for x in args))[0], attend(*args))
    with torch.autocast(args[0].device.type, BF16):
        assert attend(*(x.to(args[0].device) for x in args)).dtype is BF16


@pytest.mark.parametrize(
    "options, message",
    [
        ({"window_size": (3,)}, r"window_size as \(left, right\)"),
        ({"window_size": (-2, 0)}, "or -1 for no bound"),
        ({"softcap": 0.0}, "positive softcap"),
        ({"softcap": math.nan}, "positive softcap"),
        ({"dropout_p": 1.5}, "dropout_p from 0 to 1"),
        ({"sinks": randn(2)}, "for each of 4 heads"),
        ({"sinks": torch.arange(4)}, "sinks in fp32, bf16 or fp16"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pypto_ops.LaunchError, match=message):
        attention(*operands(9, 11), **options)
