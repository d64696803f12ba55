"""out[part, :] = the sum of one part of x's rows."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, make_ring, make_scratch, read, write

HEIGHT = 8
WIDTH = 512
CHUNK_BYTES = 4 * HEIGHT * WIDTH
LINE_BYTES = 4 * WIDTH


@dataclass
class SumTiling:
    parts: int  # at most `rows`
    rows: int
    cols: int
    pitch: int


def carry(higher, lower):
    pl.add(higher, higher, lower)
    pl.expands(lower, 0.0)


@pl.jit(datatype={"x": "x_dtype", "out": "dtype"})
def sum_rows(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], tiling: SumTiling):
    terms = pl.make_tensor(x, [tiling.rows, tiling.cols], [tiling.pitch, 1], dtype=x_dtype)
    result = pl.make_tensor(out, [tiling.parts, tiling.cols], [tiling.cols, 1], dtype=dtype)
    x_ring = make_ring([HEIGHT, WIDTH], x_dtype, 0, 0)
    wide = make_scratch([HEIGHT, WIDTH], 2 * CHUNK_BYTES)
    spare = make_scratch([HEIGHT, WIDTH], 3 * CHUNK_BYTES)
    base = 4 * CHUNK_BYTES
    out_ring = make_ring([1, WIDTH], dtype, base, 2)
    line = make_scratch([1, WIDTH], base + 2 * LINE_BYTES)
    # Sums are carried upwards like digits, so that no rounding error is met by many additions.
    low = make_scratch([1, WIDTH], base + 3 * LINE_BYTES)
    middle = make_scratch([1, WIDTH], base + 4 * LINE_BYTES)
    high = make_scratch([1, WIDTH], base + 5 * LINE_BYTES)

    with pl.section_vector():
        across = (tiling.cols + WIDTH - 1) // WIDTH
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
                pl.sum(line, read(x_ring, terms, x_dtype, place, wide), spare, dim=1)
                pl.add(low, low, line)
                count = (row - first) // HEIGHT + 1
                if count % 8 == 0:
                    carry(middle, low)
                if count % 128 == 0:
                    carry(high, middle)
            pl.add(middle, middle, low)
            pl.add(high, high, middle)
            target = pl.make_tuple(offsets=[part, col], shape=[1, cols])
            write(out_ring, result, dtype, target, high)
