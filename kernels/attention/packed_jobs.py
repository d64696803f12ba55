"""The jobs of one packed sequence, in the forward pass.

A paged sequence with few queries goes *by heads*: a job is one token, and its rows are the heads
that share their keys. If those keys are many, they are split into parts, as `parts.py` describes.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import PAGED, span, visible_keys
from pypto_ops.kernels.attention.forward_jobs import job_in_order
from pypto_ops.kernels.common.share import ceil_div


def blocks_of_token(sequence, token, tile):
    return span(sequence.low + token, sequence.high + token, 0, sequence.keys, tile).blocks


def shape_of_jobs(t, sequence, tile, form):
    slope = 1
    parts = 1
    tiles = ceil_div(sequence.queries, tile)
    count = t.heads * tiles
    if form == PAGED and sequence.queries <= t.group:
        slope = 0
        # No part may be empty, and the first or the last token sees the fewest keys.
        first_blocks = blocks_of_token(sequence, 0, tile)
        blocks = pl.min(first_blocks, blocks_of_token(sequence, sequence.queries - 1, tile))
        parts = pl.max(1, pl.min(t.parts, blocks // t.blocks_per_part))
        tiles = ceil_div(t.group, tile)
        count = t.heads // t.group * sequence.queries * tiles * parts
    return pl.make_tuple(slope=slope, parts=parts, tiles=tiles, count=count)


def job_in_sequence(t, sequence, jobs, place, tile, form):
    """The job's `queries`, as a `query_tile`, and its `steps` blocks of keys from `first` on."""
    head = 0
    token = 0
    part = 0
    rows = 0
    if jobs.slope == 1:
        job = job_in_order(t, place, t.heads, jobs.tiles)
        head = job.head
        token = job.tile * tile
        rows = pl.min(tile, sequence.queries - token)
    else:
        # Neighbouring jobs read the same keys, or else the same pages.
        kv_heads = t.heads // t.group
        skipped = place % jobs.tiles * tile
        token = place // jobs.tiles % sequence.queries
        head = place // jobs.tiles // sequence.queries % kv_heads * t.group + skipped
        part = place // jobs.tiles // sequence.queries // kv_heads
        rows = pl.min(tile, t.group - skipped)
    queries = pl.make_tuple(
        batch=sequence.batch,
        head=head if jobs.slope == 1 else sequence.first_query + token,
        kv_head=head // t.group,
        row=sequence.first_query + token if jobs.slope == 1 else head,
        rows=rows,
        slope=jobs.slope,
        sink=head,
        low=sequence.first_key + sequence.low + token,
        high=sequence.first_key + sequence.high + token,
    )
    keys = visible_keys(t, sequence, queries, tile, form)
    first_step = keys.blocks * part // jobs.parts
    return pl.make_tuple(
        queries=queries,
        part=part,
        parts=jobs.parts,
        first=keys.first + first_step * tile,
        end=keys.end,
        steps=keys.blocks * (part + 1) // jobs.parts - first_step,
    )
