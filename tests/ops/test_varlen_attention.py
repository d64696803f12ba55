import itertools
import math

import pytest
import torch
from op_checks import check_gradients, check_npu_peers, check_outputs
from support import randn, slow

import pypto_ops
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.tally import tally

varlen = torch.ops.pypto.varlen_attention
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
CAUSAL = (-1, 0)


def totals(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def reference(*args, **options):
    record = OPS["varlen_attention"]
    named = zip(record.argument_names[7:], record.defaults[7:], strict=True)
    return record.eager(*args, *(options.get(name, default) for name, default in named))


def check_packed(queries, keys, dtype=FP32, *, heads=(4, 2), size=24, spare=0, **options):
    """`spare` tokens follow the last sequence."""
    q = randn(sum(queries) + spare, heads[0], size, dtype=dtype)
    k, v = randn(2, sum(keys) + spare, heads[1], size, dtype=dtype)
    lengths = totals(queries), totals(keys, torch.int64), max(queries), max(keys)
    sinks = options.pop("sinks", None)
    functions = [
        lambda q, k, v, sinks, f=f: f(q, k, v, *lengths, sinks=sinks, **options)
        for f in (varlen, reference)
    ]
    check_outputs(*functions, q, k, v, sinks)
    check_gradients(*functions, q, k, v, sinks)


@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (50, 0), (20, 140)])
def test_packed_sequences(window):
    lengths = [130, 1, 0, 257, 17]
    check_packed(lengths, lengths, window_size=window)


@pytest.mark.usefixtures("host_target")
def test_sequences_without_queries_or_keys_and_tokens_in_no_sequence():
    queries, keys = [0, 140, 5, 0, 200, 3], [9, 0, 300, 0, 60, 3]
    check_packed(queries, keys, spare=7, window_size=CAUSAL, softcap=3.0, sinks=randn(4))


def test_only_the_used_keys_count():
    check_packed([30, 20, 9], [200, 50, 9], seqused_k=torch.tensor([131, 0, 9]), window_size=CAUSAL)


@pytest.mark.parametrize("dtype, size", [slow(BF16, 128), slow(FP32, 127), slow(FP16, 200)])
@pytest.mark.usefixtures("host_target")
def test_packed_dtypes_and_head_sizes(dtype, size):
    check_packed([150, 3, 270], [150, 99, 300], dtype, size=size, window_size=CAUSAL)


def test_no_sequences_or_no_keys():
    q, k = randn(5, 2, 8).requires_grad_(), randn(0, 2, 8).requires_grad_()
    for cu_seq_q, cu_seq_k in [(totals([]), totals([])), (totals([2, 3]), totals([0, 0]))]:
        out = varlen(q, k, k, cu_seq_q, cu_seq_k, 3, 0)
        assert torch.equal(out, torch.zeros(5, 2, 8))
        assert not torch.autograd.grad(out.sum(), q)[0].any()


def paged(queries, keys, dtype=FP32, *, heads=(4, 2), size=24, page_size=16, spare=0):
    """Unused slots hold NaN, and unused entries of the table are out of range."""
    counts = [math.ceil(length / page_size) for length in keys]
    order = torch.randperm(sum(counts) + 2)[2:].split(counts)
    table = torch.full((len(keys), max(counts) + 1), -7, dtype=torch.int32)
    caches = torch.full((2, sum(counts) + 2, page_size, heads[1], size), math.nan, dtype=dtype)
    for row, pages, length in zip(table, order, keys, strict=True):
        row[: len(pages)] = pages
        places = torch.arange(length)
        live = randn(2, length, heads[1], size, dtype=dtype)
        caches[:, pages[places // page_size], places % page_size] = live
    q = randn(sum(queries) + spare, heads[0], size, dtype=dtype)
    args = [q, *caches, totals(queries), None, max(queries), max(keys)]
    return args, {"seqused_k": torch.tensor(keys), "block_table": table}


def check_paged(args, cache, **options):
    sinks = options.pop("sinks", None)
    functions = [
        lambda *args, f=f: f(*args[:-1], sinks=args[-1], **cache, **options)
        for f in (varlen, reference)
    ]
    check_outputs(*functions, *args, sinks)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("page_size", [16, 48, 128, 272])
def test_decoding_and_prefill_in_one_batch(page_size):
    queries, keys = [1, 150, 0, 2, 1, 1, 3], [700, 411, 20, 129, 0, 1, 3]
    check_paged(*paged(queries, keys, page_size=page_size, spare=2), window_size=CAUSAL)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("window", [CAUSAL, (900, 0), (37, 0), (600, -1)])
def test_long_caches_with_every_option(window):
    """On `sim` their keys are split between cores, each sequence in its own way."""
    args, cache = paged([1, 2, 1], [2100, 1025, 30], heads=(3, 1))
    check_paged(args, cache, window_size=window, softcap=2.0, sinks=randn(3))


def test_pages_that_the_window_has_left_are_not_read():
    args, cache = paged([1, 40], [300, 200])
    expected = varlen(*args, **cache, window_size=(63, 0))
    cache["block_table"][0, : (300 - 64) // 16] = -1
    cache["block_table"][1, : (200 - 103) // 16] = -1
    assert torch.equal(varlen(*args, **cache, window_size=(63, 0)), expected)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("dtype, heads", [(BF16, 70), slow(FP32, 40), slow(FP16, 16)])
def test_mla_decoding(dtype, heads):
    args, cache = paged([1, 2, 1], [1300, 65, 9], dtype, heads=(heads, 1), size=576, page_size=32)
    args[2] = args[1][..., :512]
    check_paged(args, cache, window_size=CAUSAL, scale=0.04)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize("dtype, size", [slow(BF16, 128), slow(FP32, 127), slow(FP16, 256)])
def test_paged_dtypes_and_head_sizes(dtype, size):
    check_paged(*paged([1, 140], [1111, 150], dtype, size=size), window_size=CAUSAL)


def test_one_plan_serves_every_step():
    args, cache = paged([1, 1], [200, 150])
    varlen(*args, **cache)
    plans = tally.plans
    for lengths in ([199, 3], [130, 0], [16, 150]):
        cache["seqused_k"].copy_(torch.tensor(lengths))
        check_paged([*args[:6], max(lengths)], cache)
    assert tally.plans == plans


def test_one_plan_serves_every_step_of_a_compiled_graph():
    args, cache = paged([1, 1], [200, 150])
    compiled = torch.compile(
        lambda *args: varlen(*args, **cache), backend="aot_eager", dynamic=True
    )
    compiled(*args)
    plans = tally.plans
    for max_k in (201, 300):
        assert torch.equal(compiled(*args[:6], max_k), compiled(*args))
    assert tally.plans == plans


def test_the_longest_lengths_need_not_be_right():
    args, cache = paged([1, 140], [600, 150])
    check_paged([*args[:5], 0, 0], cache)


def test_a_longer_cache_takes_no_longer():
    def microseconds(room):
        args, cache = paged([1] * 4, [600] * 4)
        cache["block_table"] = torch.nn.functional.pad(cache["block_table"], (0, room // 16))
        with pypto_ops.findings("off"), pypto_ops.profile() as profile:
            varlen(*args[:6], 600 + room, **cache)
        return profile.microseconds

    assert microseconds(2**20) == microseconds(2**14)


@pytest.mark.usefixtures("host_target")
@pytest.mark.parametrize(
    "name, position, value, message",
    [
        ("cu_seq_q", 0, 1, "cu_seq_q does not start at 0"),
        ("cu_seq_q", 1, 7, "cu_seq_q falls, or passes the end"),
        ("cu_seq_q", 2, 0, "cu_seq_q falls"),
        ("seqused_k", 1, -1, "seqused_k is negative"),
        ("seqused_k", 0, 2**40, "more than the sequence has room for"),
        ("block_table", (1, 0), -1, "names a page that the cache does not have"),
        ("block_table", (0, 2), 7, "names a page that the cache does not have"),
    ],
)
def test_bad_indices_of_a_cache(name, position, value, message):
    args, cache = paged([1, 5], [40, 20])
    (cache | {"cu_seq_q": args[3]})[name][position] = value
    with pytest.raises(pypto_ops.LaunchError, match=message):
        varlen(*args, **cache)


@pytest.mark.parametrize("cu_seq_k", [[1, 2, 5], [0, 3, 2], [0, 2, 6]])
def test_bad_totals_of_keys(cu_seq_k):
    x = randn(5, 2, 24)
    with pytest.raises(pypto_ops.LaunchError, match="# cu_seq_k"):
        varlen(x, x, x, totals([2, 3]), torch.tensor(cu_seq_k), 3, 3)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"q": randn(1, 6, 4, 24)}, r"q as \[T, H, D\], k as \[pages, page_size, Hkv, D\]"),
        ({"k": randn(7, 24, 2, 24), "v": randn(7, 24, 2, 24)}, "a multiple of 16 tokens, got 24"),
        ({"v": randn(7, 16, 2, 513)}, "values of at most 512"),
        ({"seqused_k": None}, "needs seqused_k, and cu_seq_k=None"),
        ({"seqused_k": torch.tensor([4])}, r"seqused_k as \[B\].* seqused_k \[1\]"),
        ({"block_table": randn(2, 4)}, "block_table in int32 or int64"),
        ({"block_table": None, "k": randn(9, 2, 24), "v": randn(9, 2, 24)}, "needs cu_seq_k"),
    ],
)
def test_bad_operands(change, message):
    args, cache = paged([1, 5], [40, 20])
    named = dict(zip(OPS["varlen_attention"].argument_names, args, strict=False))
    with pytest.raises(pypto_ops.LaunchError, match=message):
        varlen(**named | cache | change)


def test_the_paged_form_has_no_gradient():
    args, cache = paged([1, 5], [40, 20])
    out = varlen(args[0].requires_grad_(), *args[1:], **cache)
    with pytest.raises(pypto_ops.LaunchError, match="no derivative with a block_table"):
        out.sum().backward()


def test_triton_refuses_it():
    x = randn(5, 2, 24)
    with pypto_ops.target("triton"), pytest.raises(pypto_ops.LaunchError, match="Pad the seq"):
        varlen(x, x, x, totals([5]), totals([5]), 5, 5)


def test_the_npu_peers():
    def train(q, k, v, heads, layout, *, atten_mask, sparse_mode, scale, **lengths):
        assert (heads, layout, sparse_mode) == (q.size(1), "TND", 3)
        assert atten_mask[3, 4] and not atten_mask[3, 3]  # True hides
        ends = [torch.tensor([0, *lengths[x]]) for x in ("actual_seq_qlen", "actual_seq_kvlen")]
        return [reference(q, k, v, *ends, 0, 0, scale=scale, window_size=CAUSAL)]

    def infer(q, k, v, *, block_table, scale, **options):
        sizes = [options[x] for x in ("input_layout", "num_heads", "block_size")]
        assert sizes == ["TND", q.size(1), k.size(1)]
        k, v = (x.unflatten(2, (options["num_key_value_heads"], -1)) for x in (k, v))
        ends = torch.tensor([0, *options["actual_seq_lengths"]])
        cache = {"seqused_k": torch.tensor(options["actual_seq_lengths_kv"])}
        return [reference(q, k, v, ends, None, 0, 0, scale=scale, block_table=block_table, **cache)]

    check_npu_peers(
        "varlen_attention", npu_fusion_attention=train, npu_fused_infer_attention_score=infer
    )
