"""`expands` and `fillpad`. Each lowers to one op for L1, and to another for the UB."""

from __future__ import annotations

from typing import Any

from pypto_ops.errors import CompileError
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir.enums import FillPadMode, MemorySpace
from pypto_ops.ir.nodes import Const, Slot
from pypto_ops.ir.ops import memory, reduce, vector
from pypto_ops.ir.ops.table import is_tile


def _is_in_l1(tile: Any) -> bool:
    return is_tile(tile) and tile.type.target_memory is MemorySpace.Mat


def _place(tile: Any) -> Any:
    is_fixed = isinstance(tile, Slot) and isinstance(tile.index, Const)
    return (tile.group, tile.index.value) if is_fixed else tile


@intrinsic
def expands(out: Any, scalar: Any) -> None:
    """Fills the valid shape of a Vec tile with one value, or on pipe MTE2 all of a Mat tile."""
    builder().call(memory.fill_l1 if _is_in_l1(out) else vector.expands, out, scalar)


@intrinsic
def fillpad(out: Any, src: Any, *, mode: FillPadMode = FillPadMode.NORMAL) -> None:
    """Copies the valid shape of `src`, and fills the rest of `out` with the `pad` of its type.

    For floats, `TilePad.max` and `TilePad.min` are the infinities. A Mat tile is padded on pipe
    MTE2, in place and with zeros.
    """
    if not _is_in_l1(out):
        builder().call(reduce.fillpad, out, src, mode=mode)
    elif _place(out) == _place(src) and mode in (FillPadMode.NORMAL, FillPadMode.INPLACE):
        builder().call(memory.pad_l1, out)
    else:
        raise CompileError("in L1, fillpad copies nothing", "pass one tile as both out and src")
