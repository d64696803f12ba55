"""Ops along one axis of an ND Vec tile: reductions, and broadcasts of their results.

A `row_` op has one value per row, in a DN `[R, 1]` tile. A `col_` op has one per column, in
`[1, C]`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pypto_ops.errors import CompileError
from pypto_ops.ir.dtypes import DataType, is_storage_only
from pypto_ops.ir.enums import FillPadMode, MemorySpace, TensorLayout, TilePad
from pypto_ops.ir.nodes import Expr
from pypto_ops.ir.ops.table import Dst, Index, Src, op, require_dtype, require_space
from pypto_ops.ir.ops.vector import NUMBERS, REALS, V, elementwise, vec_tiles

_ROW_DTYPES = (DataType.INT16, DataType.INT32, DataType.INT64, DataType.UINT64, *REALS)
_BYTES = (DataType.INT8, DataType.UINT8)
_NARROW = tuple(dtype for dtype in NUMBERS if dtype.get_bit() < 64)
_NOUNS = {"row": "row", "col": "column"}


def check_line(line: Expr, matrix: Expr, axis: str, dtypes: Sequence[DataType] = ()) -> None:
    """`line` has a value for each row or column, of one of `dtypes` or else of the matrix's."""
    (values,), (tile,) = vec_tiles(line), vec_tiles(matrix)
    if tile.layout is not TensorLayout.ND:
        raise CompileError(f"an op along an axis takes an ND tile, got {tile}")
    if dtypes:
        require_dtype(values.dtype, "the dtype of the result", dtypes)
    elif values.dtype is not tile.dtype:
        raise CompileError(f"the operands' dtypes differ: {tile.dtype} and {values.dtype}")
    if axis == "row" and (values.layout is not TensorLayout.DN or values.shape[1] != 1):
        raise CompileError(f"one value per row (dim=0) needs a DN tile of [R, 1], got {values}")
    if axis == "col" and (values.layout is not TensorLayout.ND or values.shape[0] != 1):
        raise CompileError(f"one value per column (dim=1) needs an ND tile of [1, C], got {values}")


def _reduction(axis: str, function: str) -> Callable[[Expr, Expr, Expr], None]:
    def check(out: Dst, src: Src, tmp: Dst) -> None:
        by_row = _ROW_DTYPES + _BYTES * (function in ("max", "min"))
        elementwise(by_row if axis == "row" else NUMBERS, src)
        check_line(out, src, axis)
        require_space(tmp, "tmp", MemorySpace.Vec)

    check.__name__ = check.__qualname__ = f"{axis}_{function}"
    check.__doc__ = (
        f"The {function} of each {_NOUNS[axis]} of `src`'s valid shape. `tmp` is scratch."
    )
    return op("reduce", V)(check)


def _search(axis: str, function: str) -> Callable[[Expr, Expr, Expr], None]:
    def check(out: Dst, src: Src, tmp: Dst) -> None:
        elementwise(REALS if axis == "row" else _NARROW, src)
        check_line(out, src, axis, (DataType.INT32, DataType.UINT32))
        require_space(tmp, "tmp", MemorySpace.Vec)

    check.__name__ = check.__qualname__ = f"{axis}_arg{function}"
    check.__doc__ = f"Where in each {_NOUNS[axis]} its {function} first occurs. `tmp` is scratch."
    return op("reduce", V)(check)


def _expansion(axis: str, function: str) -> Callable[[Expr, Expr, Expr], None]:
    def check(out: Dst, src: Src, scalar: Src) -> None:
        elementwise(_NARROW if function == "div" else NUMBERS, out, src)
        check_line(scalar, src, axis)

    check.__name__ = check.__qualname__ = f"{axis}_expand_{function}"
    check.__doc__ = (
        f"`out = {function}(src, scalar)`, where `scalar` has one value per {_NOUNS[axis]}."
    )
    return op("expand", V)(check)


row_sum = _reduction("row", "sum")
row_max = _reduction("row", "max")
row_min = _reduction("row", "min")
row_prod = _reduction("row", "prod")
col_sum = _reduction("col", "sum")
col_max = _reduction("col", "max")
col_min = _reduction("col", "min")
col_prod = _reduction("col", "prod")

row_argmax = _search("row", "max")
row_argmin = _search("row", "min")
col_argmax = _search("col", "max")
col_argmin = _search("col", "min")

row_expand_add = _expansion("row", "add")
row_expand_sub = _expansion("row", "sub")
row_expand_mul = _expansion("row", "mul")
row_expand_div = _expansion("row", "div")
row_expand_max = _expansion("row", "max")
row_expand_min = _expansion("row", "min")
col_expand_add = _expansion("col", "add")
col_expand_sub = _expansion("col", "sub")
col_expand_mul = _expansion("col", "mul")
col_expand_div = _expansion("col", "div")
col_expand_max = _expansion("col", "max")
col_expand_min = _expansion("col", "min")


@op("rearrange", V)
def fillpad(out: Dst, src: Src, *, mode: FillPadMode = FillPadMode.NORMAL) -> None:
    """Copies the valid shape of `src`, and fills the rest of `out` with the `pad` of its type.

    For floats, `TilePad.max` and `TilePad.min` are the infinities.
    """
    to, source = vec_tiles(out, src)
    if to.pad is TilePad.null:
        raise CompileError("the destination of fillpad must declare a pad", "give its type pad=")
    if to.dtype.get_bit() != source.dtype.get_bit():
        raise CompileError(f"fillpad cannot convert {source.dtype} to {to.dtype}")
    if is_storage_only(to.dtype) and (to.dtype.get_bit() < 8 or to.pad is not TilePad.zero):
        raise CompileError(f"fillpad cannot pad {to.dtype} with {to.pad.name}")
    holds = all(a >= b for a, b in zip(to.shape, source.shape, strict=True))
    if not (holds if mode is FillPadMode.EXPAND else to.shape == source.shape):
        raise CompileError(f"fillpad in mode {mode.name} cannot fill {to} from {source}")


@op("rearrange", V)
def fill_index(out: Dst, start: Index) -> None:
    """Fills a one-row INT32 tile with `start`, `start + 1` and so on."""
    (tile,) = vec_tiles(out)
    require_dtype(tile.dtype, "the dtype of an index tile", (DataType.INT32,))
    if tile.shape[0] != 1:
        raise CompileError(f"fill_index takes a tile of one row, got {tile}")


@op("rearrange", V)
def transpose(out: Dst, src: Src) -> None:
    """Writes the transpose of `src`'s valid shape to another tile."""
    elementwise(_NARROW, out, src)
    if out.type.shape != src.type.shape[::-1]:
        raise CompileError(f"the transpose of {src.type} cannot be {out.type}")
