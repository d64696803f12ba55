"""The tiling of elementwise kernels: [batch, rows, cols], cut into chunks of one size."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import my_share
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK = 4096  # elements
CHUNK_BYTES = 4 * CHUNK  # at most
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


def strided_tensor(pointer, dtype, tiling, batch, pitch):
    shape = [tiling.batch, tiling.rows, tiling.cols]
    return pl.make_tensor(pointer, shape, [batch, pitch, 1], dtype=dtype)


def input_tensor(pointer, dtype, tiling, number):
    batch = tiling.strides[2 * number]
    return strided_tensor(pointer, dtype, tiling, batch, tiling.strides[2 * number + 1])


def output_tensor(pointer, dtype, tiling):
    return strided_tensor(pointer, dtype, tiling, tiling.rows * tiling.cols, tiling.cols)


def grid(tiling, width, chunk=CHUNK):
    height = chunk // width
    return (tiling.rows + height - 1) // height, (tiling.cols + width - 1) // width


def my_chunks(tiling, width, chunk=CHUNK):
    """This core's first chunk, and the one after its last."""
    down, across = grid(tiling, width, chunk)
    return my_share(tiling.batch * down * across)


def locate(tiling, width, index, chunk=CHUNK):
    height = chunk // width
    down, across = grid(tiling, width, chunk)
    row = index // across % down * height
    col = index % across * width
    return pl.make_tuple(
        offsets=[index // (across * down), row, col],
        shape=[pl.min(height, tiling.rows - row), pl.min(width, tiling.cols - col)],
    )
