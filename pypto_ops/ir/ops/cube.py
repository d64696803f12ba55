"""Matrix products."""

from __future__ import annotations

from pypto_ops.errors import CompileError
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import AccPhase, MemorySpace, PipeType
from pypto_ops.ir.nodes import Expr
from pypto_ops.ir.ops.table import Dst, Src, op, require_dtype, require_space
from pypto_ops.ir.tile_type import TileType

_ACCUMULATORS = {
    DataType.INT8: DataType.INT32,
    DataType.FP16: DataType.FP32,
    DataType.BF16: DataType.FP32,
    DataType.FP32: DataType.FP32,
}


@op("product", PipeType.M)
def matmul(
    dst_tile: Dst,
    lhs_tile: Src,
    rhs_tile: Src,
    bias_tile: Src = None,
    *,
    phase: AccPhase | None = None,
) -> None:
    """`dst_tile = lhs_tile @ rhs_tile + bias_tile`. The bias can only be passed by position.

    M and K are the left tile's valid shape, and N is the right tile's valid columns. All three
    tiles are accessed compactly, so those with a tail need `compact=1`.
    """
    dst = _check_product(dst_tile, lhs_tile, rhs_tile)
    if bias_tile is None:
        return
    bias = require_space(bias_tile, "the bias", MemorySpace.Bias)
    if bias.shape != (1, dst.shape[1]) or bias.dtype is not dst.dtype:
        raise CompileError(f"the bias must be [1, {dst.shape[1]}] {dst.dtype}, got {bias}")


@op("product", PipeType.M)
def matmul_acc(
    dst_tile: Dst, acc_tile: Src, lhs_tile: Src, rhs_tile: Src, *, phase: AccPhase | None = None
) -> None:
    """`dst_tile = acc_tile + lhs_tile @ rhs_tile`, for the later blocks of a split along K."""
    dst = _check_product(dst_tile, lhs_tile, rhs_tile)
    acc = require_space(acc_tile, "the accumulator", MemorySpace.Acc)
    if (acc.shape, acc.dtype) != (dst.shape, dst.dtype):
        raise CompileError(f"the accumulator, {acc}, must match the destination, {dst}")


def _check_product(dst_tile: Expr, lhs_tile: Expr, rhs_tile: Expr) -> TileType:
    dst = require_space(dst_tile, "the destination of a matmul", MemorySpace.Acc)
    lhs = require_space(lhs_tile, "the left operand", MemorySpace.Left)
    rhs = require_space(rhs_tile, "the right operand", MemorySpace.Right)
    require_dtype(lhs.dtype, "the dtype of a matmul operand", tuple(_ACCUMULATORS))
    if rhs.dtype is not lhs.dtype:
        raise CompileError(f"the operands' dtypes differ: {lhs.dtype} and {rhs.dtype}")
    if dst.dtype is not _ACCUMULATORS[lhs.dtype]:
        raise CompileError(
            f"{lhs.dtype} operands accumulate in {_ACCUMULATORS[lhs.dtype]}, got {dst.dtype}"
        )
    (m, k), (depth, n) = lhs.shape, rhs.shape
    if k != depth:
        raise CompileError(f"K differs: the left tile is {[m, k]} and the right is {[depth, n]}")
    if dst.shape != (m, n):
        raise CompileError(f"the product is {[m, n]}, but the destination is {list(dst.shape)}")
    return dst
