"""The libraries that `csrc/host` is built into, and those of them that a kernel needs."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

from pypto_ops.ir import nodes as n
from pypto_ops.ir.dtypes import INTEGERS, DataType
from pypto_ops.ir.enums import AtomicType, MemorySpace
from pypto_ops.targets.c_family import scalar_type
from pypto_ops.targets.compiler import CSRC

# Files are compiled in a few units, since their headers take longer than most of them.
_UNITS = 4
_COMPUTING_FAMILIES = ("unary", "binary", "select", "expand", "partial", "fused")
# As `with_type` in elements.h has them.
_ELEMENTS = {
    DataType.FP32: "float",
    DataType.FP16: "pypto::Fp16",
    DataType.BF16: "pypto::Bf16",
    **{dtype: scalar_type(dtype) for dtype in INTEGERS},
}


class Part(NamedTuple):
    name: str
    units: tuple[str, ...]  # C++ sources


@functools.cache
def engine() -> Part:
    """What every kernel needs."""
    return _of_files("engine", _files("*.cpp") - _extra_files())


def parts_for(kernel: n.Kernel, headers: Collection[str]) -> list[Part]:
    """`headers` are those that the kernel's code includes."""
    groups = [group.type for program in kernel.programs for group in program.groups]
    operand_spaces = MemorySpace.Left, MemorySpace.Right
    multiplied = {tile.dtype for tile in groups if tile.target_memory in operand_spaces}
    statements = (s for program in kernel.programs for s in n.walk(program.body))
    computed = {_computed_in(s) for s in statements if isinstance(s, n.Op)}
    parts = [for_dtype("products", dtype) for dtype in multiplied]
    parts += [for_dtype("elementwise", dtype) for dtype in computed if dtype]
    if "registers" in headers or "threads" in headers:
        parts.append(_of_files("extras", _extra_files()))
    return [engine(), *sorted(parts)]


def for_dtype(family: str, dtype: DataType) -> Part:
    """See `csrc/host/parts.h`."""
    element = _ELEMENTS.get(dtype, "uint8_t")
    install = f"pypto::install_{family}<{element}>(pypto::DataType::{dtype.name})"
    unit = f'#include "host/part_{family}.h"\nconst bool is_installed = {install};\n'
    return Part(f"{family}-{dtype.to_string()}", (unit,))


def _computed_in(op: n.Op) -> DataType | None:
    """The dtype in which the op may run an elementwise loop or a reduction."""
    family, args = op.definition.family, op.args
    adds = args.get("atomic") is AtomicType.AtomicAdd
    if family == "compare":
        operand = args["lhs"]
    elif family == "reduce":
        operand = args["src"]
    elif family in _COMPUTING_FAMILIES or adds or args.get("relu_pre_mode") is not None:
        operand = next(iter(args.values()))  # the destination
    else:
        return None
    return operand.dtype if isinstance(operand, n.Tensor) else operand.type.dtype


def _extra_files() -> set[str]:
    """Vector functions and SIMT."""
    return {*_files("register_*.cpp"), "threads.cpp"}


def _files(pattern: str) -> set[str]:
    return {file.name for file in (CSRC / "host").glob(pattern)}


def _of_files(name: str, files: set[str]) -> Part:
    lines = [f'#include "host/{file}"\n' for file in sorted(files)]
    return Part(name, tuple("".join(lines[i::_UNITS]) for i in range(_UNITS)))
