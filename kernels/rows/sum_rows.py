"""out[part, :] = the sum of one part of x's rows."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, make_ring, make_scratch, read, write
from pypto_ops.kernels.common.share import ceil_div

HEIGHT = 8
WIDTH = 512


@dataclass
class SumTiling:
    parts: int  # at most `rows`
    rows: int
    cols: int
    pitch: int


def flush(higher, lower):
    pl.add(higher, higher, lower)
    pl.expands(lower, 0.0)


@pl.jit(datatype={"x": "x_dtype", "out": "dtype"})
def sum_rows(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], tiling: SumTiling):
    terms = pl.make_tensor(x, [tiling.rows, tiling.cols], [tiling.pitch, 1], dtype=x_dtype)
    result = pl.make_tensor(out, [tiling.parts, tiling.cols], [tiling.cols, 1], dtype=dtype)
    x_ring = make_ring([HEIGHT, WIDTH], x_dtype)
    wide = make_scratch([HEIGHT, WIDTH])
    tmp = make_scratch([HEIGHT, WIDTH])
    out_ring = make_ring([1, WIDTH], dtype)
    line = make_scratch([1, WIDTH])
    # A cascade sum in three levels: each takes few additions, so rounding errors stay small.
    low = make_scratch([1, WIDTH])
    middle = make_scratch([1, WIDTH])
    high = make_scratch([1, WIDTH])

    with pl.section_vector():
        across = ceil_div(tiling.cols, WIDTH)
        for index in pl.range(pl.get_block_idx(), tiling.parts * across, pl.get_block_num()):
            part = index // across
            col = index % across * WIDTH
            cols = pl.min(WIDTH, tiling.cols - col)
            first = tiling.rows * part // tiling.parts
            end = tiling.rows * (part + 1) // tiling.parts
            pl.set_validshape(line, [1, cols])
            clear(low, [1, cols])
            clear(middle, [1, cols])
            clear(high, [1, cols])
            for row in pl.range(first, end, HEIGHT):
                place = pl.make_tuple(offsets=[row, col], shape=[pl.min(HEIGHT, end - row), cols])
                pl.set_validshape(wide, place.shape)
                pl.sum(line, read(x_ring, terms, x_dtype, place, wide), tmp, dim=1)
                pl.add(low, low, line)
                count = (row - first) // HEIGHT + 1
                if count % 8 == 0:
                    flush(middle, low)
                if count % 128 == 0:
                    flush(high, middle)
            pl.add(middle, middle, low)
            pl.add(high, high, middle)
            target = pl.make_tuple(offsets=[part, col], shape=[1, cols])
            write(out_ring, result, dtype, target, high)
