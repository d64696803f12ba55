"""Reads single elements of an index tensor, which is contiguous and either int32 or int64.

The width is a run-time value, so that an index tensor does not double a kernel's variants.
"""

import pypto_ops.language as pl


def view_indices(pointer, count, item_bytes):
    return pl.make_tuple(
        narrow=pl.make_tensor(pointer, [1, count], [count, 1], dtype=pl.DT_INT32),
        wide=pl.make_tensor(pointer, [1, count], [count, 1], dtype=pl.DT_INT64),
        item_bytes=item_bytes,
    )


def read_index(indices, position):
    """The caller keeps `position` inside the tensor, and checks the value before it uses it."""
    value = 0
    if indices.item_bytes == 8:
        value = pl.getval(indices.wide, position)
    else:
        value = pl.getval(indices.narrow, position)
    return value
