"""The record that describes an op. The op table makes them, and each `Op` node holds one."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import PipeType


class Role(enum.Flag):
    """What an operand may be, and what the op does to it. No role means a compile-time option."""

    NONE = 0
    TILE = enum.auto()
    TENSOR = enum.auto()
    SCALAR = enum.auto()
    INDEX = enum.auto()
    INDICES = enum.auto()
    REAL = enum.auto()  # a Python integer stands for a float
    READ = enum.auto()
    WRITE = enum.auto()


Args = dict[str, Any]


@dataclass(frozen=True, eq=False)
class OpDef:
    """One record of the table. `pipe` and `result` may depend on the arguments."""

    name: str
    family: str
    check: Callable[..., Any]
    pipe: PipeType | Callable[[Args], PipeType]
    result: Callable[[Args], DataType] | None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.check, eval_str=True)

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        return {
            name: getattr(parameter.annotation, "__metadata__", [Role.NONE])[0]
            for name, parameter in self.signature.parameters.items()
        }

    def pipe_for(self, args: Args) -> PipeType:
        return self.pipe if isinstance(self.pipe, PipeType) else self.pipe(args)
