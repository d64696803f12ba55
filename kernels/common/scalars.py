"""Reads tensors that hold one number in all, or one for each row, without a copy at full size."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring


def read_element(pointer, dtype):
    """For fp32 and integers."""
    return pl.getval(pl.make_tensor(pointer, [1, 1], [1, 1], dtype=dtype), 0)


def read_truth(pointer, dtype):
    return 1.0 if read_element(pointer, dtype) != 0 else 0.0


def read_widened(pointer, dtype):
    """For 16-bit floats, which the vector unit converts to fp32."""
    narrow = make_ring([1, 16], dtype, 1).current()
    wide = make_ring([1, 16], pl.DT_FP32, 1).current()
    pl.set_validshape(narrow, [1, 1])
    pl.set_validshape(wide, [1, 1])
    pl.load(narrow, pl.make_tensor(pointer, [1, 1], [1, 1], dtype=dtype), [0, 0])
    pl.cast(wide, narrow, mode=pl.RoundMode.CAST_NONE)
    return pl.getval(wide, 0)


def first_column(place):
    """Where a batch of matrices that have one number for each row holds those of this place."""
    offsets = [place.offsets[0], place.offsets[1], place.offsets[2], 0]
    return pl.make_tuple(offsets=offsets, shape=[place.shape[0], 1])


def spread_first_column(tile, column, tmp, place):
    """Widens an fp32 tile of one valid column to the place's shape."""
    # The maximum of one element turns the rows into the column that a broadcast takes.
    pl.set_validshape(column, [place.shape[0], 1])
    pl.maximum(column, tile, tmp, dim=0)
    pl.set_validshape(tile, place.shape)
    pl.expands(tile, 1.0)
    pl.expand_mul(tile, tile, column, dim=0)
