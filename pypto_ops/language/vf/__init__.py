"""Vector functions: `pl.vector_function`, the `vf` namespace and its options."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from pypto_ops.errors import CompileTypeError
from pypto_ops.ir import vf as Vf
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
    "vector_function",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def vector_function(function: _Function) -> _Function:
    """Marks a function that computes on registers with `vf` ops.

    A call of it is one op on pipe V, which holds the mutex ids of the tiles that it touches.
    """
    if not isinstance(function, FunctionType):
        raise CompileTypeError(f"vector_function decorates a function, got {function!r}")
    function.__dict__["is_vector_function"] = True
    return function
