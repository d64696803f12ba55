"""Tiles that hold one fp32 value for each row of a block, such as the row's maximum.

Reductions and broadcasts take such values as a column, while elementwise ops and transfers take a
line. The two shapes have the same bytes, so each value is declared as both.
"""

import pypto_ops.language as pl


def make_per_row(rows, depth=1):
    line = pl.TileType(shape=[1, rows], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    column = pl.TileType(shape=[rows, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
    lines = pl.make_tile_group(type=line, depth=depth)
    columns = pl.make_tile_group(type=column, addrs=lines)
    return pl.make_tuple(lines=lines, columns=columns)


def per_row(values, rows, slot=0):
    """The first `rows` values, as a `line` and as a `column`."""
    line = values.lines[slot]
    column = values.columns[slot]
    pl.set_validshape(line, [1, rows])
    pl.set_validshape(column, [rows, 1])
    return pl.make_tuple(line=line, column=column)
