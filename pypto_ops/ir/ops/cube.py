"""Matrix products."""

from __future__ import annotations

from typing import Any

from pypto_ops.errors import CompileError
from pypto_ops.ir.dtypes import FP4, FP8, DataType
from pypto_ops.ir.enums import AccPhase, MemorySpace, PipeType
from pypto_ops.ir.nodes import UNASSIGNED, Const, Expr, Slot
from pypto_ops.ir.ops.table import Dst, Src, op, require_dtype, require_space
from pypto_ops.ir.tile_type import TileType

_ACCUMULATORS = {
    DataType.INT8: DataType.INT32,
    DataType.FP16: DataType.FP32,
    DataType.BF16: DataType.FP32,
    DataType.FP32: DataType.FP32,
    DataType.HF8: DataType.FP32,
    **dict.fromkeys(FP8, DataType.FP32),
}
_MX_ACCUMULATORS = dict.fromkeys(FP8 + FP4, DataType.FP32)
MX_GROUP = 32  # elements of K that share a scale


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

    INT8 sums in INT32. FP16, BF16, FP32, HF8 and any pair of FP8 types sum in FP32.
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
    _check_accumulator(acc_tile, _check_product(dst_tile, lhs_tile, rhs_tile))


@op("product", PipeType.M)
def matmul_mx(
    dst_tile: Dst,
    lhs_tile: Src,
    rhs_tile: Src,
    scale_a: Src,
    scale_b: Src,
    *,
    phase: AccPhase | None = None,
) -> None:
    """As `matmul`, for two FP8 or two FP4 operands in which every 32 elements of K have a scale.

    K is a multiple of 64. `scale_a` is a ScaleLeft tile of `[M, K / 32]`, and `scale_b` a
    ScaleRight tile of `[K / 32, N]`. Each must lie at its operand's address shifted right by 4.
    """
    _check_mx_product(dst_tile, lhs_tile, rhs_tile, scale_a, scale_b)


@op("product", PipeType.M)
def matmul_mx_acc(
    dst_tile: Dst,
    acc_tile: Src,
    lhs_tile: Src,
    rhs_tile: Src,
    scale_a: Src,
    scale_b: Src,
    *,
    phase: AccPhase | None = None,
) -> None:
    """As `matmul_acc`, with the operands of `matmul_mx`."""
    _check_accumulator(acc_tile, _check_mx_product(dst_tile, lhs_tile, rhs_tile, scale_a, scale_b))


def _check_accumulator(acc_tile: Expr, dst: TileType) -> None:
    acc = require_space(acc_tile, "the accumulator", MemorySpace.Acc)
    if (acc.shape, acc.dtype) != (dst.shape, dst.dtype):
        raise CompileError(f"the accumulator, {acc}, must match the destination, {dst}")


def _check_mx_product(dst: Expr, lhs: Any, rhs: Any, scale_a: Expr, scale_b: Expr) -> TileType:
    result = _check_product(dst, lhs, rhs, _MX_ACCUMULATORS)
    (m, k), n = lhs.type.shape, result.shape[1]
    if k % (2 * MX_GROUP):
        raise CompileError(f"an MX product needs K to be a multiple of 64, got {k}")
    _check_scales(scale_a, "scale_a", MemorySpace.ScaleLeft, (m, k // MX_GROUP), lhs)
    _check_scales(scale_b, "scale_b", MemorySpace.ScaleRight, (k // MX_GROUP, n), rhs)
    return result


def _check_scales(
    scales: Expr, name: str, space: MemorySpace, shape: tuple[int, int], operand: Expr
) -> None:
    if require_space(scales, name, space).shape != shape:
        raise CompileError(f"{name} must be {list(shape)}, got {scales.type}")
    found, data = _address(scales), _address(operand)
    if found is not None and data is not None and found != data >> 4:
        raise CompileError(
            f"{name} is at {found:#x}, but the cube reads the scales of a tile at {data:#x} "
            f"from {data >> 4:#x}",
            fix="give it its operand's address >> 4",
        )


def _address(tile: Expr) -> int | None:
    if isinstance(tile, Slot) and isinstance(tile.index, Const) and tile.group.addresses:
        address = tile.group.addresses[int(tile.index.value)]
        return None if address == UNASSIGNED else address
    return None


def _check_product(
    dst_tile: Expr, lhs_tile: Expr, rhs_tile: Expr, sums: dict[DataType, DataType] = _ACCUMULATORS
) -> TileType:
    dst = require_space(dst_tile, "the destination of a matmul", MemorySpace.Acc)
    lhs = require_space(lhs_tile, "the left operand", MemorySpace.Left)
    rhs = require_space(rhs_tile, "the right operand", MemorySpace.Right)
    require_dtype(lhs.dtype, "the dtype of a matmul operand", tuple(sums))
    if rhs.dtype not in next((kin for kin in (FP8, FP4) if lhs.dtype in kin), (lhs.dtype,)):
        raise CompileError(f"the operands' dtypes differ: {lhs.dtype} and {rhs.dtype}")
    if dst.dtype is not sums[lhs.dtype]:
        raise CompileError(f"{lhs.dtype} operands accumulate in {sums[lhs.dtype]}, got {dst.dtype}")
    (m, k), (depth, n) = lhs.shape, rhs.shape
    if k != depth:
        raise CompileError(f"K differs: the left tile is {[m, k]} and the right is {[depth, n]}")
    if dst.shape != (m, n):
        raise CompileError(f"the product is {[m, n]}, but the destination is {list(dst.shape)}")
    return dst
