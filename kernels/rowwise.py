"""The tiling of kernels that work along rows: [outer, inner, rows, cols], cut into bands.

A *band* is as many rows as fit one chunk. A row that is wider than a chunk is a band of its own,
and is *streamed*: each pass over it reads it again, a segment at a time. A *stream* is a tensor
with the ring through which its chunks pass.

The UB is divided into cells of one fp32 chunk each. A stream takes two, and the mutex ids of the
same numbers.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import chunks
from pypto_ops.runtime.tilingkey import TilingKeyField

CELL = 4096  # elements
CELL_BYTES = 4 * CELL
CELLS = 14
WIDTHS = [32, 64, 128, 256, 512, 1024, 2048, CELL]
MAX_HEIGHT = 64
MAX_INPUTS = 3


class RowKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)  # a chunk's columns


class ReductionKey(RowKey):
    Streamed = TilingKeyField(bits=1, values=[0, 1])  # whether rows are wider than that


@dataclass
class RowTiling:
    """Outputs are contiguous. Each input has three strides, in elements, and zero broadcasts."""

    outer: int
    inner: int
    rows: int
    cols: int
    strides: "int[9]"


def band_height(width):
    return pl.min(MAX_HEIGHT, CELL // width)


def like_output(pointer, dtype, tiling, outer, inner, pitch):
    sizes = [tiling.outer, tiling.inner, tiling.rows, tiling.cols]
    return pl.make_tensor(pointer, sizes, [outer, inner, pitch, 1], dtype=dtype)


def input_tensor(pointer, dtype, tiling, number):
    outer = tiling.strides[3 * number]
    inner = tiling.strides[3 * number + 1]
    return like_output(pointer, dtype, tiling, outer, inner, tiling.strides[3 * number + 2])


def open_input(pointer, dtype, tiling, number, width, cell):
    return open_stream(input_tensor(pointer, dtype, tiling, number), dtype, width, cell)


def open_output(pointer, dtype, tiling, width, cell):
    matrix = tiling.rows * tiling.cols
    tensor = like_output(pointer, dtype, tiling, tiling.inner * matrix, matrix, tiling.cols)
    return open_stream(tensor, dtype, width, cell)


def open_stream(tensor, dtype, width, cell):
    ring = chunks.make_ring([band_height(width), width], dtype, cell * CELL_BYTES, cell)
    return pl.make_tuple(tensor=tensor, ring=ring)


def make_scratch(width, cell):
    return chunks.make_scratch([band_height(width), width], cell * CELL_BYTES)


def bands_per_matrix(tiling, width):
    return (tiling.rows + band_height(width) - 1) // band_height(width)


def count_bands(tiling, width):
    return tiling.outer * tiling.inner * bands_per_matrix(tiling, width)


def my_bands(tiling, width):
    """This core's first band, and the one after its last."""
    return chunks.my_share(count_bands(tiling, width))


def locate(tiling, width, index):
    down = bands_per_matrix(tiling, width)
    row = index % down * band_height(width)
    return pl.make_tuple(
        outer=index // down // tiling.inner,
        inner=index // down % tiling.inner,
        row=row,
        rows=pl.min(band_height(width), tiling.rows - row),
        cols=tiling.cols,
        width=width,
    )


def place_in(band, col, cols):
    return pl.make_tuple(offsets=[band.outer, band.inner, band.row, col], shape=[band.rows, cols])


def segment(band, col):
    """The place of the band's chunk that starts at `col`."""
    return place_in(band, col, pl.min(band.width, band.cols - col))


def read(stream, dtype, place, scratch):
    """A chunk in fp32, to be used at once. `scratch` gets its shape, and may be what holds it."""
    pl.set_validshape(scratch, place.shape)
    return chunks.read(stream.ring, stream.tensor, dtype, place, scratch)


def fetch(scratch, stream, dtype, place):
    """Puts a chunk in `scratch`, where it can be changed and kept."""
    chunks.fetch(scratch, stream.ring, stream.tensor, dtype, place)


def write(stream, dtype, place, value):
    chunks.write(stream.ring, stream.tensor, dtype, place, value)
