"""Vector functions: `pl.vector_function`, the `vf` namespace and its options."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.nodes import CoreQuery
from pypto_ops.ir.vf import vf
from pypto_ops.ir.vf.enums import (
    BinType,
    CastLayout,
    DataCopyMode,
    DuplicatePos,
    HistType,
    IndexOrder,
    LoadDist,
    MaskPattern,
    MaskWidth,
    MemBarMode,
    MergeMode,
    PackPart,
    SaturateMode,
    SqueezeMode,
    StoreDist,
    VFRoundMode,
)
from pypto_ops.language import simt

__all__ = [
    "BinType",
    "CastLayout",
    "DataCopyMode",
    "DuplicatePos",
    "HistType",
    "IndexOrder",
    "LoadDist",
    "MaskPattern",
    "MaskWidth",
    "MemBarMode",
    "MergeMode",
    "PackPart",
    "SaturateMode",
    "SqueezeMode",
    "StoreDist",
    "VFRoundMode",
    "Vf",
    "get_spr",
    "vector_function",
    "vf",
]

Vf = vf


def vector_function(
    function: Any = None, /, *, mode: str = "simd", max_threads: int | None = None
) -> Any:
    """Marks a function that computes on registers with `vf` ops.

    A call of it is one op on pipe V, which holds the mutex ids of the tiles that it touches.
    `mode="simt"` gives `pl.simt.function` instead.
    """
    if mode == "simt":
        decorate = simt.function(max_threads=max_threads)
        return decorate if function is None else decorate(function)
    if mode != "simd" or max_threads is not None:
        raise CompileError(f'mode must be "simd", or "simt" to go with max_threads; got {mode!r}')
    if function is None:
        return vector_function
    if not isinstance(function, FunctionType):
        raise CompileTypeError(f"vector_function decorates a function, got {function!r}")
    function.__dict__["is_vector_function"] = True
    return function


@intrinsic
def get_spr() -> Any:
    """How many bytes `vf.squeeze` has kept since `vf.clear_spr`."""
    return builder().snapshot(CoreQuery(DataType.INT64, "kept_bytes"))
