"""How work is divided among the blocks of a launch, and between a block's two vector cores."""

import pypto_ops.language as pl


def ceil_div(a, b):
    return (a + b - 1) // b


def my_block():
    """A cube core and its vector cores are one block, so they get the same jobs."""
    return pl.get_block_idx() // pl.get_subblock_num()


def my_share(count):
    """The first of `count` jobs that falls to this block, and the one after its last."""
    block = my_block()
    return count * block // pl.get_block_num(), count * (block + 1) // pl.get_block_num()


def place_in_waves(wave):
    """The job that this block takes in a wave. Every other wave is dealt in reverse."""
    blocks = pl.get_block_num()
    return wave * blocks + (my_block() if wave % 2 == 0 else blocks - 1 - my_block())


def count_my_waves(count):
    """How many of the first `count` jobs fall to this block."""
    whole_waves = count // pl.get_block_num()
    return whole_waves + 1 if place_in_waves(whole_waves) < count else whole_waves


def product_rows(rows, split):
    """The most rows that one vector core gets from an accumulator that is declared with `rows`."""
    return rows // 2 if split else rows


def first_share(rows, split):
    """The first vector core's rows of a product: half with `split`, and otherwise all."""
    return ceil_div(rows, 2) if split else rows


def rows_from(rows, first_rows):
    """This vector core's `offset` and `rows`, if the first core gets `first_rows` of them."""
    offset = pl.get_subblock_idx() * first_rows
    return pl.make_tuple(offset=offset, rows=pl.min(first_rows, rows - offset))


def row_share(rows, split):
    """This vector core's part of a product with `rows` valid rows."""
    return rows_from(rows, first_share(rows, split))
