"""`torch.ops.pypto.varlen_attention`, and the private ops under it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.attention.blocks import FRACTAL_KEYS, MAX_VALUE_WIDTH, UNBOUNDED
from pypto_ops.ops.attention import (
    check_heads,
    check_scoring,
    hidden_from_npu,
    sides_of,
    sum_sink_grads,
    written_out,
)
from pypto_ops.planning.attention import MAX_PAGED_HEAD_SIZE, Scoring
from pypto_ops.planning.attention_backward import plan_backward
from pypto_ops.planning.strides import for_l1
from pypto_ops.planning.varlen_attention import Lengths, as_batch, packed_part, plan_packed_forward
from pypto_ops.registry import autocast, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding
from pypto_ops.runtime.plan import Plan

_OP = "varlen_attention"
# The private ops take q, k, v, the fields of `Lengths` and those of `Scoring` from its second on.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seq_q, Tensor? cu_seq_k, Tensor? seqused_k, "
    "Tensor? block_table, float? scale, int left, int right, float? softcap, Tensor? sinks"
)


def _split(args: Sequence[Any]) -> tuple[Lengths, Scoring]:
    """The arguments that follow v."""
    scale, left, right, softcap, sinks, *_ = args[4:]
    return Lengths(*args[:4]), Scoring(False, scale, left, right, softcap, sinks)


def _check(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, scoring: Scoring) -> None:
    checks.require_one_float_dtype(_OP, q=q, k=k, v=v)
    checks.require_indices(_OP, **lengths._asdict())
    is_paged = lengths.block_table is not None
    if not (
        q.dim() == 3
        and k.dim() == v.dim() == 3 + is_paged
        and checks.same_shape(k.shape[:-1], v.shape[:-1])
        and q.size(2) == k.size(-1)
    ):
        keys = "pages, page_size" if is_paged else "Tk"
        raise LaunchError(
            f"pypto.{_OP} needs q as [T, H, D], k as [{keys}, Hkv, D] and v as [{keys}, Hkv, Dv], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    heads = _OP, q.size(1), k.size(-2), q.size(2), v.size(-1)
    if is_paged:
        check_heads(*heads, MAX_PAGED_HEAD_SIZE)
        _check_pages(k, v, lengths)
    else:
        check_heads(*heads)
    _check_lengths(lengths)
    check_scoring(_OP, scoring, q.size(1))


def _check_pages(k: Tensor, v: Tensor, lengths: Lengths) -> None:
    if lengths.cu_seq_k is not None or lengths.seqused_k is None:
        raise LaunchError(f"with a block_table, pypto.{_OP} needs seqused_k, and cu_seq_k=None")
    if k.size(1) == 0 or k.size(1) % FRACTAL_KEYS:
        raise LaunchError(
            f"pypto.{_OP} needs pages of a multiple of {FRACTAL_KEYS} tokens, got {k.size(1)}"
        )
    if v.size(3) > MAX_VALUE_WIDTH:
        raise LaunchError(
            f"pypto.{_OP} takes values of at most {MAX_VALUE_WIDTH} elements, got {v.size(3)}"
        )


def _check_lengths(lengths: Lengths) -> None:
    cu_seq_q, cu_seq_k, seqused_k, table = lengths
    if cu_seq_k is None and table is None:
        raise LaunchError(f"pypto.{_OP} needs cu_seq_k, or else a block_table")
    if not (
        cu_seq_q.dim() == 1
        and cu_seq_q.size(0) > 0
        and (cu_seq_k is None or checks.same_shape(cu_seq_k.shape, cu_seq_q.shape))
        and (seqused_k is None or checks.same_shape(seqused_k.shape, (cu_seq_q.size(0) - 1,)))
        and (table is None or (table.dim() == 2 and table.size(0) == cu_seq_q.size(0) - 1))
    ):
        named = lengths._asdict().items()
        given = ", ".join(f"{name} {list(x.shape)}" for name, x in named if x is not None)
        raise LaunchError(
            f"for B sequences, pypto.{_OP} needs cu_seq_q and cu_seq_k as [B + 1], seqused_k as "
            f"[B] and block_table as [B, most pages]; got {given}"
        )


def _outputs(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """The paged form has no gradient, and so no logsumexp."""
    lengths, scoring = _split(args)
    _check(q, k, v, lengths, scoring)
    tokens, heads, _ = q.shape
    logsumexp_shape = (heads, tokens if lengths.block_table is None else 0)
    out = q.new_empty(tokens, heads, v.size(-1))
    return out, q.new_empty(logsumexp_shape, dtype=torch.float32)


def _plan(
    plan: Plan, outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any
) -> None:
    (out, logsumexp), (lengths, scoring) = outputs, _split(args)
    if out.numel() == 0:
        plan.fill(logsumexp, 0)
        return
    part, readable = packed_part(plan, q, k, v, out, out, lengths, scoring)
    plan_packed_forward(plan, part, readable, args[-2:], out, logsumexp)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    lengths, s = _split(inputs[3:])
    ctx.options = s.scale, s.left, s.right, s.softcap
    ctx.save_for_backward(*output, *inputs[:3], *lengths, s.sinks)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, sinks = ctx.saved_tensors
    *grads, sink_grads = torch.ops.pypto._varlen_attention_backward(
        grad, *tensors, *ctx.options, sinks
    )
    dsinks = None if sinks is None else sum_sink_grads(sink_grads, sinks)
    return *grads, *[None] * (len(Lengths._fields) + len(ctx.options)), dsinks, None, None


def _backward_outputs(
    grad: Tensor, out: Tensor, logsumexp: Tensor, q: Tensor, k: Tensor, v: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    lengths, scoring = _split(args)
    if lengths.block_table is not None:
        raise LaunchError(f"pypto.{_OP} has no derivative with a block_table")
    for given, expected in zip((out, logsumexp), _outputs(q, k, v, *args), strict=True):
        if given.dtype is not expected.dtype or not checks.same_shape(given.shape, expected.shape):
            raise LaunchError(f"pypto._{_OP}_backward needs the outputs of its forward pass")
    if grad.dtype is not out.dtype or not checks.same_shape(grad.shape, out.shape):
        raise LaunchError(f"pypto._{_OP}_backward needs grad like out")
    sink_grads = logsumexp.new_empty(0 if scoring.sinks is None else logsumexp.shape)
    return *(x.new_empty(x.shape) for x in (q, k, v)), sink_grads


def _backward_plan(plan: Plan, grads: tuple[Tensor, ...], *args: Any) -> None:
    grad, out, logsumexp, q, k, v = args[:6]
    lengths, scoring = _split(args[6:])
    # No job visits a token that is in no sequence, or in one that lacks queries or keys.
    for x in grads:
        if x.numel():
            plan.fill(x, 0)
    if out.numel() == 0 or k.size(0) == 0:
        return
    grad, out = (for_l1(plan, x, 2) for x in (grad, out))
    part, readable = packed_part(plan, q, k, v, out, grad, lengths, scoring)
    results = *map(as_batch, grads[:3]), None, None if scoring.sinks is None else grads[3]
    saved = as_batch(grad), as_batch(out), logsumexp.unsqueeze(0)
    plan_backward(plan, part, results, *saved, readable[:3])


def _sharding(q: Size, k: Size, v: Size, *args: Any) -> Sharding:
    lengths, scoring = _split(args)
    rows: Labels = [None, "head", None]
    keys: Labels = [None] * (len(k) - 3) + rows
    whole: list[Labels | None] = [None if x is None else [None] * len(x) for x in lengths]
    sinks: Labels | None = None if scoring.sinks is None else ["head"]
    inputs = [rows, keys, keys, *whole, sinks]
    return Sharding(inputs, [rows, ["head", None]], evenly="head" if q[1] != k[-2] else None)


def _backward_sharding(*args: Any) -> Sharding:
    forward = _sharding(*args[3:])
    (rows, per_query), sinks = forward.outputs, forward.inputs[-1]
    inputs = [rows, rows, per_query, *forward.inputs]
    return Sharding(inputs, [rows, rows, rows, sinks and per_query], evenly=forward.evenly)


def _varlen_attention(*args: Any) -> Tensor:
    q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, scale, window, softcap, sinks, used, table = args
    lengths, options = (cu_seq_q, cu_seq_k, used, table), (*sides_of(_OP, window), softcap, sinks)
    longest = _rounded_up(max_q), _rounded_up(max_k)
    forward = torch.ops.pypto._varlen_attention_forward.default
    return forward(q, k, v, *lengths, scale, *options, *longest)[0]


def _rounded_up(length: int | torch.SymInt) -> int:
    """It only tunes the launch, and must not ask for a new plan at every step."""
    if isinstance(length, torch.SymInt):
        return UNBOUNDED
    return min(1 << max(length - 1, 0).bit_length(), UNBOUNDED)


def _reference(*args: Any) -> Tensor:
    q, k, v, cu_seq_q, cu_seq_k, _, _, scale, (left, right), softcap, sinks, used, table = args
    scoring, outs = Scoring(False, scale, left, right, softcap, sinks), []
    for number, (start, end) in enumerate(pairwise(cu_seq_q.tolist())):
        if table is None:
            keys = [x[cu_seq_k[number] : cu_seq_k[number + 1]] for x in (k, v)]
        else:
            pages = table[number, : math.ceil(int(used[number]) / k.size(1))]
            keys = [x[pages].flatten(0, 1) for x in (k, v)]
        live_k, live_v = (as_batch(x if used is None else x[: used[number]]) for x in keys)
        out = written_out(as_batch(q[start:end]), live_k, live_v, None, scoring)
        outs.append(out[0].transpose(0, 1))
    return torch.cat([*outs, q.new_zeros(q.size(0) - int(cu_seq_q[-1]), q.size(1), v.size(-1))])


@functools.cache  # so that equal operands compare equal
def _totals(tokens: int, sequences: int) -> Operand:
    """Each sequence is longer than the one before it."""

    def values(*_: Any) -> Tensor:
        return torch.arange(sequences + 1) ** 2 * tokens // sequences**2

    return Operand((sequences + 1,), torch.int32, values=values)


def _decoding(q: Operand, cache: Operand, values: Operand, *options: Any) -> tuple[Any, ...]:
    """Each query is a sequence, and has a share of the pages."""
    batch, (pages, page_size) = q.shape[0], cache.shape[:2]
    most = pages // max(1, batch) * page_size

    def table(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randperm(math.prod(shape), generator=generator).view(shape)

    def lengths(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(most // 2, most + 1, shape, generator=generator)

    cu_seq_q = Operand((batch + 1,), torch.int32, values=lambda *_: torch.arange(batch + 1))
    used = Operand((batch,), torch.int32, values=lengths)
    block_table = Operand((batch, most // page_size), torch.int32, values=table)
    return q, cache, values, cu_seq_q, None, 1, most, None, (-1, 0), *options, used, block_table


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, size in product(FLOATS, (40, 72, 200, MAX_PAGED_HEAD_SIZE)):
        options = 4.0, Operand((2,), torch.float32)
        if size < MAX_PAGED_HEAD_SIZE:
            q, kv = Operand((45, 2, size), dtype), Operand((250, 1, size), dtype)
            yield q, kv, kv, _totals(45, 3), _totals(250, 3), 25, 139, None, (60, 0), *options
        # These keys are split between cores.
        q, cache = Operand((2, 2, size), dtype), Operand((44, 48, 1, size), dtype)
        values = Operand((44, 48, 1, min(size, MAX_VALUE_WIDTH)), dtype)
        yield _decoding(q, cache, values, *options)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    tokens, batch, page_size = math.prod(layer.batch) * layer.tokens, 3, 32
    qkv, totals = layer.operand(tokens, layer.heads, layer.head_size), _totals(tokens, batch)
    q = layer.operand(batch, layer.heads, layer.head_size)
    cache = layer.operand(batch * (tokens // page_size + 1), page_size, *q.shape[1:])
    return {
        "packed causal attention": (qkv, qkv, qkv, totals, totals, tokens, tokens, None, (-1, 0)),
        "paged decoding": _decoding(q, cache, cache, None, None),
    }


def _npu_peers(npu: Any, *args: Any) -> dict[str, Any]:
    """torch_npu takes the lengths as lists, which are made here so that they are not timed."""
    q, k, v, cu_seq_q, cu_seq_k, max_q, _, scale, window, softcap, sinks, used, table = args
    if tuple(window) != (-1, 0) or softcap or sinks is not None:
        return {}
    scale = scale or q.size(2) ** -0.5
    if table is None and used is None:
        options = {"atten_mask": hidden_from_npu(q), "sparse_mode": 3, "scale": scale}
        options["actual_seq_qlen"] = cu_seq_q[1:].tolist()
        options["actual_seq_kvlen"] = cu_seq_k[1:].tolist()
        train = npu.npu_fusion_attention
        return {"npu_fusion_attention": lambda: train(q, k, v, q.size(1), "TND", **options)[0]}
    if table is None or max_q != 1:
        return {}
    infer = functools.partial(
        npu.npu_fused_infer_attention_score,
        *(q, k.flatten(2), v.flatten(2)),
        actual_seq_lengths=cu_seq_q[1:].tolist(),
        actual_seq_lengths_kv=used.tolist(),
        block_table=table,
        num_heads=q.size(1),
        scale=scale,
        input_layout="TND",
        num_key_value_heads=k.size(2),
        block_size=k.size(1),
    )
    return {"npu_fused_infer_attention_score": lambda: infer()[0]}


define(
    Op(
        f"_varlen_attention_forward({_ARGUMENTS}, SymInt max_q, SymInt max_k) "
        "-> (Tensor out, Tensor logsumexp)",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        sharding=_sharding,
    )
)
define(
    Op(
        f"_varlen_attention_backward(Tensor grad, Tensor out, Tensor logsumexp, {_ARGUMENTS}) "
        "-> (Tensor dq, Tensor dk, Tensor dv, Tensor sink_grads)",
        _backward_outputs,
        _backward_plan,
        sharding=_backward_sharding,
    )
)
define(
    Op(
        "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seq_q, Tensor? cu_seq_k, "
        "SymInt max_q, SymInt max_k, *, float? scale=None, int[] window_size=[-1, -1], "
        "float? softcap=None, Tensor? sinks=None, Tensor? seqused_k=None, "
        "Tensor? block_table=None) -> Tensor",
        composite=_varlen_attention,
        autocast=autocast.lower("q", "k", "v"),
        reference=_reference,
        samples=_samples,
        trained=(3,),
        has_gradient=lambda *args: args[-1] is None,
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="attention over packed sequences, or over a paged cache",
        operands="See [attention.md](attention.md#packed-sequences-and-paged-caches)",
        sharded_along="the heads. With fewer K/V heads, these must divide evenly between the ranks",
    )
)
