"""Reads the one number of a tensor as a scalar, which tile ops take in place of a tile."""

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
