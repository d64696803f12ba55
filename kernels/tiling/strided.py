"""The tiling of elementwise jobs whose tensors all have strides: [a, b, c, rows, cols], in chunks.

One launch does several *jobs*. Their chunks are numbered end to end, and shared among the cores. A
job's TilingData is a few arrays of integers:

    sizes    the number of its first chunk, and the five sizes
    strides  four for each tensor, in elements. The last axis has a stride of 1.
    lookup   for each index tensor: its three strides, its length and its item size. Then the lowest
             index that is allowed, and the size and stride of the axis that it indexes.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.runtime.tilingkey import TilingKeyField

WIDTHS = [32, 64, 128, 256, 1024, 4096]
BATCH_AXES = 3


class StridedKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)  # a chunk's columns


def count_chunks(sizes, shape):
    matrices = sizes[1] * sizes[2] * sizes[3]
    return matrices * ceil_div(sizes[4], shape[0]) * ceil_div(sizes[5], shape[1])


def chunks_in_job(sizes, shape, first, end):
    """The part of this core's chunks that the job has, numbered from the job's first."""
    return pl.max(first - sizes[0], 0), pl.min(end - sizes[0], count_chunks(sizes, shape))


def locate(sizes, shape, index):
    """The place of a chunk. `batch` says which matrix it is in."""
    down = ceil_div(sizes[4], shape[0])
    across = ceil_div(sizes[5], shape[1])
    matrix = index // (across * down)
    row = index // across % down * shape[0]
    col = index % across * shape[1]
    return pl.make_tuple(
        batch=[matrix // sizes[3] // sizes[2], matrix // sizes[3] % sizes[2], matrix % sizes[3]],
        offsets=[row, col],
        shape=[pl.min(shape[0], sizes[4] - row), pl.min(shape[1], sizes[5] - col)],
    )


def batch_offset(strides, first, place):
    offset = place.batch[0] * strides[first] + place.batch[1] * strides[first + 1]
    return offset + place.batch[2] * strides[first + 2]


def look_up(pointer, lookup, place):
    """The offset that an index adds to a chunk's matrix. An index that is out of range traps."""
    indices = view_indices(pointer, lookup[3], lookup[4])
    index = read_index(indices, batch_offset(lookup, 0, place))
    if index < lookup[5] or index >= lookup[6]:
        pl.trap()  # the index is out of range
    return (index + lookup[6] if index < 0 else index) * lookup[7]


def matrix_at(pointer, sizes, strides, number, place, offset):
    """The matrix of the job's tensor with this `number` that holds the chunk."""
    start = pl.addptr(pointer, batch_offset(strides, 4 * number, place) + offset)
    return pl.make_tensor(start, [sizes[4], sizes[5]], [strides[4 * number + 3], 1])
