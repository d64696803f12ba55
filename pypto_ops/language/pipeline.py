"""`pl.pipeline`: overlapping the cube and vector stages of a loop that is written serially."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pypto_ops.errors import CompileError
from pypto_ops.ir.tile_type import is_int

_MAX_PRELOAD = 16
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class PipelineConfig:
    """Passed as `jit(pipeline=...)`.

    Args:
        preload: How many iterations each stage lags behind the previous one on its core. A list has
            a value for each pipelined loop. With 0 nothing lags, and only the flags are added.
        sync_only: The same as `preload=0`.
    """

    preload: int | Sequence[int] = 2
    sync_only: bool = False

    def __post_init__(self) -> None:
        values = self._preloads()
        if not values or not all(is_int(n) and 0 <= n <= _MAX_PRELOAD for n in values):
            raise CompileError(f"preload must be from 0 to {_MAX_PRELOAD}, got {self.preload!r}")

    def _preloads(self) -> tuple[int, ...]:
        if self.sync_only:
            return (0,)
        return tuple(self.preload) if isinstance(self.preload, Sequence) else (self.preload,)


def stage(function: _Function) -> _Function:
    """Marks a helper as one stage of a pipelined loop. Without `pipeline=` it is a plain helper."""
    function.__dict__["is_stage"] = True
    return function
