"""Vector ops that expand to other ops, or that choose between them.

The fused ones keep their partial results in the first source, as they do on the device.
"""

from __future__ import annotations

from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError, warn_at
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import RoundMode
from pypto_ops.ir.ops import indexed, vector
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.tile_type import is_int

_ROUND = RoundMode.CAST_ROUND


def _convert(out: Any, src: Any, target_type: DataType, mode: RoundMode) -> None:
    if is_tile(out) and out.type.dtype is not target_type:
        raise CompileError(f"target_type is {target_type!r}, but out is a {out.type} tile")
    if src.type.dtype is target_type:
        builder().call(vector.mul, out, src, 1)  # a cast would round FP32 to whole numbers
    else:
        builder().call(vector.cast, out, src, mode=mode)


@intrinsic
def add_relu(out: Any, lhs: Any, rhs: Any) -> None:
    """`out = relu(lhs + rhs)`. It overwrites `lhs`."""
    builder().call(vector.add, lhs, lhs, rhs)
    builder().call(vector.relu, out, lhs)


@intrinsic
def sub_relu(out: Any, lhs: Any, rhs: Any) -> None:
    """`out = relu(lhs - rhs)`. It overwrites `lhs`."""
    builder().call(vector.sub, lhs, lhs, rhs)
    builder().call(vector.relu, out, lhs)


@intrinsic
def add_relu_cast(
    out: Any, lhs: Any, rhs: Any, *, target_type: DataType, mode: RoundMode = _ROUND
) -> None:
    """`relu(lhs + rhs)`, cast to `target_type`, the dtype of `out`. It overwrites `lhs`."""
    add_relu(lhs, lhs, rhs)
    _convert(out, lhs, target_type, mode)


@intrinsic
def sub_relu_cast(
    out: Any, lhs: Any, rhs: Any, *, target_type: DataType, mode: RoundMode = _ROUND
) -> None:
    """`relu(lhs - rhs)`, cast to `target_type`, the dtype of `out`. It overwrites `lhs`."""
    sub_relu(lhs, lhs, rhs)
    _convert(out, lhs, target_type, mode)


@intrinsic
def mul_cast(
    out: Any, lhs: Any, rhs: Any, *, target_type: DataType, mode: RoundMode = _ROUND
) -> None:
    """`lhs * rhs`, cast to `target_type`, the dtype of `out`. It overwrites `lhs`."""
    builder().call(vector.mul, lhs, lhs, rhs)
    _convert(out, lhs, target_type, mode)


@intrinsic
def mul_add_dst(out: Any, lhs: Any, rhs: Any) -> None:
    """`out += lhs * rhs`. It overwrites `lhs`."""
    builder().call(vector.mul, lhs, lhs, rhs)
    builder().call(vector.add, out, lhs, out)


@intrinsic
def fused_mul_add(out: Any, lhs: Any, rhs: Any) -> None:
    """`out = lhs * out + rhs`. It overwrites `lhs`."""
    builder().call(vector.mul, lhs, lhs, out)
    builder().call(vector.add, out, lhs, rhs)


@intrinsic
def fused_mul_add_relu(out: Any, a: Any, b: Any) -> None:
    """`out = relu(a * out + b)`. It overwrites `a`."""
    builder().call(vector.mul, a, a, out)
    add_relu(out, a, b)


@intrinsic
def xor(out: Any, lhs: Any, rhs: Any, tmp: Any) -> None:
    """`out = lhs ^ rhs`. `tmp` is scratch, which this chip does not use."""
    if not is_tile(tmp):
        raise CompileTypeError(f"xor: tmp must be a tile, got {tmp!r}")
    builder().call(vector.xor_, out, lhs, rhs)


@intrinsic
def gather(
    out: Any, src: Any, idx: Any, tmp: Any, *more: Any, cmp_mode: int = 0, offset: Any = 0
) -> None:
    """`out[i, j]` becomes element `idx[i, j] + offset` of `src`, counted over its whole shape.

    `tmp` is scratch, of the type of `idx`.

    With five tiles it is `gather(out, src, limits, counts, tmp)`. Row `i` of `out` then lists where
    row `i` of `src` equals element `i` of `limits`, or with `cmp_mode=4` exceeds it, and element
    `i` of `counts` is the length of that list in bytes. Positions start at `offset`, and run on
    from row to row with each row rounded up to 64. Integers, and FP32 values once rounded to
    integers, are compared as unsigned.
    """
    if more:
        options = {"cmp_mode": cmp_mode, "offset": offset}
        builder().call(indexed.gather_where, out, src, idx, tmp, *more, **options)
        return
    if not is_int(cmp_mode) or cmp_mode:
        raise CompileError("cmp_mode needs the form gather(out, src, limits, counts, tmp)")
    if not is_int(offset) or offset:
        builder().call(vector.add, tmp, idx, offset)
        idx = tmp
    builder().call(indexed.gather, out, src, idx, tmp)


@intrinsic
def mrgsort2(
    src0: Any, src1: Any, dst: Any, tmp: Any, *extra_srcs: Any, exhausted: bool = False
) -> None:
    """Merges two to four sorted lists of records, and fills the valid part of `dst` with the best.

    `tmp` receives the whole merged list. With `exhausted`, merging stops when any list runs out.

    Huawei documents this order, but its compiler reads `(dst, src0, tmp, src1)`. That order is
    taken here when the third tile is wider than the fourth, which only `tmp` can be.
    """
    if is_tile(dst) and is_tile(tmp):
        if dst.type.shape[1] > tmp.type.shape[1]:
            dst, src0, tmp, src1 = src0, src1, dst, tmp
        elif dst.type.shape == tmp.type.shape:
            warn_at(
                builder().location,
                "mrgsort2 takes these as (src0, src1, dst, tmp), but Huawei's compiler reads "
                "(dst, src0, tmp, src1). To be sure of the order, make tmp the widest tile.",
            )
    builder().call(indexed.mrgsort2, src0, src1, dst, tmp, *extra_srcs, exhausted=exhausted)
