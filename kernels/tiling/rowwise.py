"""The tiling of kernels that work along rows: [outer, inner, rows, cols], cut into bands.

A *band* is a few rows that pass through the UB together. If they are wider than a chunk, the band
is *streamed*: each pass over it reads it again, a segment at a time. A *stream* is a tensor with
the ring through which its chunks pass.

Each vector op has a fixed cost to start, so chunks are as tall as the UB allows. For that, a kernel
states how many fp32 *chunks* it declares, and how many *lines*, which are one row of a chunk. A
ring counts as two.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, make_ring, read, write
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.kernels.tiling.matrices import input_matrices, output_matrices
from pypto_ops.runtime.tilingkey import TilingKeyField

WIDTHS = [32, 64, 128, 256, 512, 1024, 2048, 4096]
# Some kernels also have room for one row of this width, if all their tensors have 16 bits.
WIDE = 8192
MAX_HEIGHT = 64
ROOM_BYTES = 244 * 1024  # for chunks and lines. The rest of the UB is for row statistics.


class RowKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)  # a chunk's columns
    Streamed = TilingKeyField(bits=1, values=[0, 1])  # whether rows are wider than that


@dataclass
class RowTiling:
    """Outputs are contiguous. Each input has three strides, in elements, and zero broadcasts."""

    outer: int
    inner: int
    rows: int
    cols: int
    height: int  # of a band, at most that of a chunk
    strides: "int[9]"


def chunk_shape(width, chunks, lines):
    height = (ROOM_BYTES // (4 * width) - lines) // chunks
    return [1 if width == WIDE else min(MAX_HEIGHT, height), width]


def as_column(line, rows):
    """The bytes of a [1, rows] tile as a column, which row reductions write and broadcasts read."""
    column = pl.TileType(shape=[rows, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
    return pl.make_tile(column, addr=line)


def input_tensor(pointer, dtype, tiling, number):
    return input_matrices(pointer, dtype, tiling, number, tiling.rows, tiling.cols)


def output_tensor(pointer, dtype, tiling):
    return output_matrices(pointer, dtype, tiling, tiling.rows, tiling.cols)


def per_row_tensor(pointer, dtype, tiling):
    """A contiguous tensor that has one value for each row. A band's values are one line of it."""
    return output_matrices(pointer, dtype, tiling, 1, tiling.rows)


def open_input(pointer, dtype, tiling, number, shape):
    tensor = input_tensor(pointer, dtype, tiling, number)
    return pl.make_tuple(tensor=tensor, ring=make_ring(shape, dtype))


def open_output(pointer, dtype, tiling, shape):
    tensor = output_tensor(pointer, dtype, tiling)
    return pl.make_tuple(tensor=tensor, ring=make_ring(shape, dtype))


def bands_per_matrix(tiling):
    return ceil_div(tiling.rows, tiling.height)


def count_bands(tiling):
    return tiling.outer * tiling.inner * bands_per_matrix(tiling)


def my_bands(tiling):
    """This core's first band, and the one after its last."""
    return my_share(count_bands(tiling))


def locate_band(tiling, width, index):
    down = bands_per_matrix(tiling)
    row = index % down * tiling.height
    return pl.make_tuple(
        outer=index // down // tiling.inner,
        inner=index // down % tiling.inner,
        row=row,
        rows=pl.min(tiling.height, tiling.rows - row),
        cols=tiling.cols,
        width=width,
    )


def place_in(band, col, cols):
    return pl.make_tuple(offsets=[band.outer, band.inner, band.row, col], shape=[band.rows, cols])


def per_row_place(band):
    return pl.make_tuple(offsets=[band.outer, band.inner, 0, band.row], shape=[1, band.rows])


def segment(band, col):
    """The place of the band's chunk that starts at `col`."""
    return place_in(band, col, pl.min(band.width, band.cols - col))


def read_chunk(stream, dtype, place, scratch):
    """A chunk in fp32, to be used at once. `scratch` gets its shape, and may be what holds it."""
    pl.set_validshape(scratch, place.shape)
    return read(stream.ring, stream.tensor, dtype, place, scratch)


def fetch_chunk(scratch, stream, dtype, place):
    """Puts a chunk in `scratch`, where it can be changed and kept."""
    fetch(scratch, stream.ring, stream.tensor, dtype, place)


def write_chunk(stream, dtype, place, value):
    write(stream.ring, stream.tensor, dtype, place, value)
