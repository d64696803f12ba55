"""How the IR's types and enumerations are written in PTO-ISA."""

from __future__ import annotations

import enum
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import PipeType, TensorLayout
from pypto_ops.ir.tile_type import TileType

_ELEMENTS = {
    DataType.BOOL: "uint8_t",
    DataType.FP16: "half",
    DataType.BF16: "bfloat16_t",
    DataType.FP32: "float",
    DataType.FP8E4M3FN: "float8_e4m3_t",
    DataType.FP8E5M2: "float8_e5m2_t",
    DataType.FP8E8M0: "float8_e8m0_t",
    DataType.HF8: "hifloat8_t",
    DataType.FP4E2M1: "float4_e2m1x2_t",
    DataType.FP4E1M2: "float4_e1m2x2_t",
    DataType.INT4: "int4b_t",
}
# The order of the fractals, and of the elements inside one.
_LAYOUTS = {
    TensorLayout.ND: ("RowMajor", "NoneBox"),
    TensorLayout.DN: ("ColMajor", "NoneBox"),
    TensorLayout.NZ: ("ColMajor", "RowMajor"),
    TensorLayout.ZN: ("RowMajor", "ColMajor"),
    TensorLayout.ZZ: ("RowMajor", "RowMajor"),
    TensorLayout.NN: ("ColMajor", "ColMajor"),
}
_COMPACT_MODES = ("Null", "Normal", "RowPlusOne")


def element_type(dtype: DataType) -> str:
    return _ELEMENTS.get(dtype) or f"{dtype.to_string()}_t"


def tile_type(tile: TileType) -> str:
    outer, inner = _LAYOUTS[tile.layout]
    rows, cols = tile.shape
    return (
        f"Tile<TileType::{tile.target_memory.name}, {element_type(tile.dtype)}, {rows}, {cols}, "
        f"BLayout::{outer}, DYNAMIC, DYNAMIC, SLayout::{inner}, {tile.fractal}, "
        f"PadValue::{tile.pad.name.title()}, CompactMode::{_COMPACT_MODES[tile.compact]}>"
    )


def constant(member: enum.Enum) -> str:
    if isinstance(member, PipeType):
        return f"PIPE_{member.name}"
    return f"{type(member).__name__}::{member.name}"


def call(function: str, *args: Any) -> str:
    return f"{function}({', '.join(map(str, args))})"


def template(function: str, *options: enum.Enum) -> str:
    return f"{function}<{', '.join(map(constant, options))}>"
