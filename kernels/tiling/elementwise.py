"""The tiling of elementwise kernels: [batch, rows, cols], cut into chunks of one size."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK = 4096  # elements
WIDTHS = [32, 256, 1024, CHUNK]


class ElementwiseKey:
    # A chunk's columns. Narrow chunks have more rows.
    Width = TilingKeyField(bits=2, values=WIDTHS)


@dataclass
class ElementwiseTiling:
    """Outputs are contiguous. Each input has two strides, in elements, and zero broadcasts."""

    batch: int
    rows: int
    cols: int
    strides: "int[6]"


def chunk_shape(width, chunk=CHUNK):
    return [chunk // width, width]


def input_tensor(pointer, dtype, tiling, number):
    steps = [tiling.strides[2 * number], tiling.strides[2 * number + 1], 1]
    return pl.make_tensor(pointer, [tiling.batch, tiling.rows, tiling.cols], steps, dtype=dtype)


def output_tensor(pointer, dtype, tiling):
    steps = [tiling.rows * tiling.cols, tiling.cols, 1]
    return pl.make_tensor(pointer, [tiling.batch, tiling.rows, tiling.cols], steps, dtype=dtype)


def grid(tiling, width, chunk=CHUNK):
    """The numbers of chunks down and across one matrix."""
    return ceil_div(tiling.rows, chunk // width), ceil_div(tiling.cols, width)


def my_chunks(tiling, width, chunk=CHUNK):
    """This core's first chunk, and the one after its last."""
    down, across = grid(tiling, width, chunk)
    return my_share(tiling.batch * down * across)


def locate(tiling, width, index, chunk=CHUNK):
    """The place of the chunk with this index."""
    height = chunk // width
    down, across = grid(tiling, width, chunk)
    row = index // across % down * height
    col = index % across * width
    return pl.make_tuple(
        offsets=[index // (across * down), row, col],
        shape=[pl.min(height, tiling.rows - row), pl.min(width, tiling.cols - col)],
    )
