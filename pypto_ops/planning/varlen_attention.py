"""Plans attention over packed sequences. To the kernels, these are one batch of `[1, H, T, D]`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.attention import blocks
from pypto_ops.kernels.attention.packed import merge_paged_parts, packed_attention
from pypto_ops.kernels.attention.parts import COPIES
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.planning.attention import AttentionPart, Scoring, attention_part
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import AttentionProblem
from pypto_ops.runtime.plan import Plan

# The most bytes in a block of keys with which L1 has room for the overlapping slots of pages.
_PAGED_OPERAND_BYTES = 72 * 1024


class Lengths(NamedTuple):
    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None


def as_batch(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def packed_part(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad: Tensor,
    lengths: Lengths,
    scoring: Scoring,
) -> tuple[AttentionPart, list[Tensor | None]]:
    """Also returns the lengths as the kernels take them."""
    if not policy_for(plan.target).reads_lengths:
        raise LaunchError(
            f"pypto.varlen_attention does not run on the {plan.target.name} target. "
            "Pad the sequences, and call pypto.attention with a mask"
        )
    table = lengths.block_table
    keys = [as_batch(x) if table is None else x.transpose(1, 2) for x in (k, v)]
    form = blocks.PACKED if table is None else blocks.PAGED
    part = attention_part(
        plan, as_batch(q), keys[0], keys[1], None, as_batch(out), as_batch(grad), scoring, form
    )
    sizes = [0 if x is None else x.itemsize for x in lengths]
    part = part.with_tiling(
        sequences=lengths.cu_seq_q.size(0) - 1,
        cu_seq_q_bytes=sizes[0],
        cu_seq_k_bytes=sizes[1],
        seqused_k_bytes=sizes[2],
        table_bytes=sizes[3],
    )
    if table is not None:
        part = part.with_tiling(table_width=table.size(1), pages=k.size(0), page_size=k.size(1))
    return part, [None if x is None else plan.contiguous(x) for x in lengths]


def plan_packed_forward(
    plan: Plan,
    part: AttentionPart,
    lengths: list[Tensor | None],
    longest: tuple[int, int],
    out: Tensor,
    logsumexp: Tensor | None,
) -> None:
    """The `longest` queries and keys only tune the launch, so they need not be right."""
    policy, t, (q, k, v, *_) = policy_for(plan.target), part.tiling, part.inputs
    room = t.table_width * t.page_size if t.page_size else t.keys
    max_q, max_k = longest[0], max(1, min(longest[1], room))
    problem = AttentionProblem(
        t.heads, min(max_q, t.queries), max_k, part.key["Width"], q.dtype, 0, True
    )
    key = part.key | policy.attention_key(problem._replace(queries=1024))
    part = part.with_key(**key | policy.forward_attention_key(plan, problem, key))
    if t.page_size:
        part = _with_pages(plan, part, max_k)
    if part.key["Lag"]:
        part = part.with_tiling(heads_per_wave=policy.attention_waves(problem, part.key["Tile"])[0])

    t, accs, statistics = part.tiling, None, None
    if t.parts > 1:
        accs = plan.empty((t.queries * t.heads, t.parts, t.value_size), torch.float32)
        statistics = plan.empty((t.queries * t.heads, 2, t.parts, COPIES), torch.float32)
    most_jobs = t.heads * (part.tiles(t.queries) + t.sequences) * t.parts
    args = q, k, v, part.sinks, *lengths, out, logsumexp, accs, statistics, t
    plan.launch(packed_attention, policy.cube_blocks(most_jobs), part.key, *args)
    if t.parts > 1:
        block_dim = min(t.queries * t.heads, plan.target.workers(CoreKind.VECTOR))
        key = {name: part.key[name] for name in ("Width", "Tile")}
        args = accs, statistics, lengths[0], lengths[2], out, t
        plan.launch(merge_paged_parts, block_dim, key, *args)


def _with_pages(plan: Plan, part: AttentionPart, max_k: int) -> AttentionPart:
    t, key_bytes = part.tiling, part.key["Width"] * part.inputs[0].itemsize
    tile = 128 if key_bytes <= 256 else 64 if 64 * key_bytes <= _PAGED_OPERAND_BYTES else 32
    jobs = t.queries * t.heads // t.group * ceil_div(t.group, tile)
    most, least_keys = policy_for(plan.target).paged_parts(jobs)
    parts = max(1, min(most, max_k // least_keys))
    return part.with_key(Tile=tile).with_tiling(
        parts=parts, blocks_per_part=ceil_div(least_keys, tile)
    )
