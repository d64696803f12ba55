"""How work is divided among the blocks of a launch, and between a block's two vector cores."""

import pypto_ops.language as pl


def ceil_div(a, b):
    return (a + b - 1) // b


def my_share(count):
    """The first of `count` jobs that falls to this block, and the one after its last.

    A cube core and its vector cores are one block, so they get the same jobs.
    """
    block = pl.get_block_idx() // pl.get_subblock_num()
    return count * block // pl.get_block_num(), count * (block + 1) // pl.get_block_num()


def product_rows(rows, split):
    """The most rows that one vector core gets from an accumulator that is declared with `rows`."""
    return rows // 2 if split else rows


def row_share(rows, split):
    """This vector core's part of a product with `rows` valid rows: an `offset`, and its `rows`.

    With `split`, each vector core gets half. Otherwise the first gets all, and the second has 0.
    """
    most = ceil_div(rows, 2) if split else rows
    offset = pl.get_subblock_idx() * most
    return pl.make_tuple(offset=offset, rows=pl.min(most, rows - offset))
