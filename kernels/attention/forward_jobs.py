"""Which jobs a block of a forward kernel takes when it runs with a lag, and in what order.

A job is a tile of one head's queries, and one of the `parts` of its keys. The blocks take jobs in
waves, so that those which run together read the same keys, and L2 serves all but one of them.

`heads_per_wave` heads are taken together. Under a causal mask, later queries see more keys, so
their jobs come first, and every other wave is dealt in reverse, which evens out the work.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import dense_sequence, query_tile, visible_keys
from pypto_ops.kernels.common.share import ceil_div, count_my_waves, place_in_waves


def count_my_jobs(t, tile):
    return count_my_waves(t.batches * t.heads * ceil_div(t.queries, tile) * t.parts)


def job_in_order(t, place, all_heads, tiles):
    """The `head` and the `tile` of the job at this place."""
    first_head = place // (t.heads_per_wave * tiles) * t.heads_per_wave
    heads = pl.min(t.heads_per_wave, all_heads - first_head)
    rank = place - first_head * tiles
    return pl.make_tuple(head=first_head + rank % heads, tile=tiles - 1 - rank // heads)


def job_in_wave(t, tile, form, wave):
    """The job's `queries`, and its `steps` blocks of the keys from `first` to `end`."""
    place = place_in_waves(wave)
    part = place % t.parts
    job = job_in_order(t, place // t.parts, t.batches * t.heads, ceil_div(t.queries, tile))
    sequence = dense_sequence(t, job.head // t.heads)
    queries = query_tile(t, sequence, job.head % t.heads, job.tile * tile, t.queries, tile)
    keys = visible_keys(t, sequence, queries, tile, form)
    skipped = part * t.blocks_per_part
    return pl.make_tuple(
        queries=queries,
        part=part,
        first=keys.first + skipped * tile,
        end=keys.end,
        steps=pl.min(t.blocks_per_part, keys.blocks - skipped),
    )
