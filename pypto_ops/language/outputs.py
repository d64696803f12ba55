"""`pl.init_output`, which is written in the language itself."""

from __future__ import annotations

from typing import Any

from pypto_ops.frontend import tile_groups
from pypto_ops.frontend.builder import intrinsic
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.ops import memory, sync, vector
from pypto_ops.ir.tile_type import TileType
from pypto_ops.language import control, pointers

_WIDTH = 2048


@intrinsic
def _start_of_ub(dtype: DataType) -> Any:
    """Unlike a tile from `make_tile`, this is not listed among the kernel's own declarations."""
    group = tile_groups.declare(TileType([1, _WIDTH], dtype), 0, mutex_ids=(), depth=1)
    return tile_groups.GroupHandle(group)[0]


def init_output(tensor: Any, *, offset: Any = 0, size: Any, value: Any = 0) -> None:
    """Sets `size` elements of a tensor, from the linear `offset`, to `value`.

    It drains this vector core's pipes, and overwrites the UB's first 2048 elements.
    """
    flat = pointers.make_tensor(tensor, [1, offset + size])
    tile = _start_of_ub(tensor.dtype)
    sync.bar_all()
    memory.set_validshape(tile, [1, _WIDTH])
    vector.expands(tile, value)
    sync.bar_all()
    for start in control.range(0, size, _WIDTH):
        memory.set_validshape(tile, [1, min(_WIDTH, size - start)])
        memory.store(flat, tile, [0, offset + start])
    sync.bar_all()
