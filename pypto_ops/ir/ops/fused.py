"""Vector ops that have three inputs, or whose inputs differ in extent or dtype."""

from __future__ import annotations

from pypto_ops.errors import CompileError
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import QuantMode
from pypto_ops.ir.nodes import Expr
from pypto_ops.ir.ops.reduce import check_line
from pypto_ops.ir.ops.table import Dst, Scalar, Src, Updated, op, require_dtype
from pypto_ops.ir.ops.vector import NUMBERS, REALS, V, elementwise, vec_tiles

_D = DataType


@op("fused", V)
def addc(out: Dst, a: Src, b: Src, c: Src) -> None:
    """`out = a + b + c`"""
    elementwise(NUMBERS, out, a, b, c)


@op("fused", V)
def axpy(out: Updated, src: Src, alpha: Scalar) -> None:
    """`out += alpha * src`, with `alpha` in the dtype of `src`. FP16 can be added to FP32."""
    to, source = vec_tiles(out, src)
    require_dtype(to.dtype, "the dtype of this op", REALS)
    require_dtype(source.dtype, "the dtype of src", tuple(dict.fromkeys((_D.FP16, to.dtype))))


@op("partial", V)
def partadd(out: Dst, src0: Src, src1: Src) -> None:
    """`src0 + src1` where both are valid, and elsewhere the one that is.

    One source must have the valid shape of `out`, and the other no more.
    """
    elementwise(NUMBERS, out, src0, src1)


@op("partial", V)
def partmul(out: Dst, src0: Src, src1: Src) -> None:
    """As `partadd`, for the product."""
    elementwise(NUMBERS, out, src0, src1)


@op("partial", V)
def partmax(out: Dst, src0: Src, src1: Src) -> None:
    """As `partadd`, for the larger."""
    elementwise(NUMBERS, out, src0, src1)


@op("partial", V)
def partmin(out: Dst, src0: Src, src1: Src) -> None:
    """As `partadd`, for the smaller."""
    elementwise(NUMBERS, out, src0, src1)


def _check_quantization(whole: Expr, real: Expr, *per_row: Expr) -> None:
    vec_tiles(whole, real)
    elementwise((_D.FP32,), real)
    for line in per_row:
        check_line(line, real, "row")


@op("fused", V)
def quant(
    out: Dst, src: Src, scale: Src, *, mode: QuantMode = QuantMode.SYM, offset: Src = None
) -> None:
    """Rounds FP32 `src * scale` to INT8, or in mode `ASYM`, `src * scale + offset` to UINT8.

    `scale` and `offset` are FP32 `[R, 1]`. Ties go to even, and the result saturates.
    """
    is_symmetric = mode is QuantMode.SYM
    if not is_symmetric and offset is None:
        raise CompileError("quant in mode ASYM needs an offset")
    _check_quantization(out, src, *([scale] if is_symmetric else [scale, offset]))
    result = _D.INT8 if is_symmetric else _D.UINT8
    require_dtype(out.type.dtype, f"the result of quant in mode {mode.name}", (result,))


@op("fused", V)
def dequant(out: Dst, src: Src, scale: Src, offset: Src) -> None:
    """`out = (src - offset) * scale`, from INT8 or INT16 to FP32, with parameters of `[R, 1]`."""
    _check_quantization(src, out, scale, offset)
    require_dtype(src.type.dtype, "the source of dequant", (_D.INT8, _D.INT16))
