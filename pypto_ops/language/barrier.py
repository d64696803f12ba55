"""`pl.system.sync_all`: a barrier across the cores of all blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir.enums import SyncAllMode, SyncCoreType
from pypto_ops.ir.ops import sync


@intrinsic
def sync_all(
    workspaces: Sequence[Any] | None = None,
    *,
    core_type: SyncCoreType = SyncCoreType.MIX,
    mode: SyncAllMode = SyncAllMode.HARD,
) -> None:
    """Drains this core's pipes, and waits until all cores of `core_type`, in every block, have.

    All blocks must be running at once, so `block_dim` cannot exceed the chip's count of cores. Mode
    `SOFT` does the same as `HARD`: it leaves its `workspaces` alone, and every core must take part.
    """
    if not isinstance(mode, SyncAllMode):
        raise CompileTypeError(f"sync_all: mode must be a pl.SyncAllMode, got {mode!r}")
    if bool(workspaces) != (mode is SyncAllMode.SOFT):
        raise CompileError("sync_all takes a list of workspaces in mode SOFT, and only then")
    builder().call(sync.sync_all, core_type=core_type)
