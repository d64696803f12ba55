"""Which jobs a block of the forward kernel takes when it runs with a lag, and in what order.

A job is a tile of one head's queries, and one of the `parts` of its keys. The blocks take jobs in
waves, so that those which run together read the same keys, and L2 serves all but one of them.

`heads_per_wave` heads are taken together. Under a causal mask, later queries see more keys, so
their jobs come first, and every other wave is dealt in reverse, which evens out the work.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import key_blocks
from pypto_ops.kernels.common.share import ceil_div, my_block


def place_in_waves(wave):
    blocks = pl.get_block_num()
    return wave * blocks + (my_block() if wave % 2 == 0 else blocks - 1 - my_block())


def count_my_jobs(t, tile):
    count = t.batches * t.heads * ceil_div(t.queries, tile) * t.parts
    last_wave = (count - 1) // pl.get_block_num()
    return last_wave + 1 if place_in_waves(last_wave) < count else last_wave


def job_in_wave(t, tile, wave):
    """The job's queries, and its `steps` blocks of keys from `first_step` on."""
    place = place_in_waves(wave)
    part = place % t.parts
    tiles = ceil_div(t.queries, tile)
    first_head = place // t.parts // (t.heads_per_wave * tiles) * t.heads_per_wave
    heads = pl.min(t.heads_per_wave, t.batches * t.heads - first_head)
    rank = place // t.parts - first_head * tiles
    head = first_head + rank % heads
    start = (tiles - 1 - rank // heads) * tile
    queries = pl.make_tuple(start=start, size=pl.min(tile, t.queries - start))
    first_step = part * t.blocks_per_part
    return pl.make_tuple(
        batch=head // t.heads,
        head=head % t.heads,
        start=start,
        part=part,
        first_step=first_step,
        steps=pl.min(t.blocks_per_part, key_blocks(t, queries, tile) - first_step),
    )
