"""The tiling of kernels that work along rows: [outer, inner, rows, cols], cut into bands.

A *band* is a few rows that pass through the UB together. If they are wider than a chunk, the band
is *streamed*: each pass over it reads it again, a segment at a time. A *stream* is a tensor with
the ring through which its chunks pass.

Every op has a cost of its own, so chunks are as tall as the UB allows. From its start the UB holds
a kernel's *cells*, of one fp32 chunk each, then *lines* of one row each, then statistics. A stream
takes two cells, and the mutex ids of the same numbers.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, make_ring, make_scratch, my_share, read, write
from pypto_ops.runtime.tilingkey import TilingKeyField

WIDTHS = [32, 64, 128, 256, 512, 1024, 2048, 4096]
MAX_HEIGHT = 64
ROOM_BYTES = 244 * 1024  # for cells and lines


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


def chunk_shape(width, cells, lines):
    return [min(MAX_HEIGHT, (ROOM_BYTES // (4 * width) - lines) // cells), width]


def cell_address(shape, cell):
    return cell * 4 * shape[0] * shape[1]


def line_address(shape, cells, line):
    return cell_address(shape, cells) + line * 4 * shape[1]


def make_cell(shape, cell):
    return make_scratch(shape, cell_address(shape, cell))


def strided_tensor(pointer, dtype, tiling, outer, inner, pitch):
    sizes = [tiling.outer, tiling.inner, tiling.rows, tiling.cols]
    return pl.make_tensor(pointer, sizes, [outer, inner, pitch, 1], dtype=dtype)


def input_tensor(pointer, dtype, tiling, number):
    outer = tiling.strides[3 * number]
    inner = tiling.strides[3 * number + 1]
    return strided_tensor(pointer, dtype, tiling, outer, inner, tiling.strides[3 * number + 2])


def open_input(pointer, dtype, tiling, number, shape, cell):
    return open_stream(input_tensor(pointer, dtype, tiling, number), dtype, shape, cell)


def open_output(pointer, dtype, tiling, shape, cell):
    matrix = tiling.rows * tiling.cols
    tensor = strided_tensor(pointer, dtype, tiling, tiling.inner * matrix, matrix, tiling.cols)
    return open_stream(tensor, dtype, shape, cell)


def open_stream(tensor, dtype, shape, cell):
    ring = make_ring(shape, dtype, cell_address(shape, cell), cell)
    return pl.make_tuple(tensor=tensor, ring=ring)


def bands_per_matrix(tiling):
    return (tiling.rows + tiling.height - 1) // tiling.height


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
