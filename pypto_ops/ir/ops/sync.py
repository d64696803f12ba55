"""Synchronization between pipes and between cores: `pl.system`."""

from __future__ import annotations

from pypto_ops.errors import CompileError
from pypto_ops.ir.enums import MUTEX_COUNT, CrossCoreSyncMode, PipeType, SyncCoreType
from pypto_ops.ir.nodes import Const, Expr, Kernel, Op, walk
from pypto_ops.ir.ops.table import Index, op

_INTRA_BLOCK = CrossCoreSyncMode.INTRA_BLOCK


def _check_id(value: Expr, name: str, count: int) -> None:
    if isinstance(value, Const) and not 0 <= value.value < count:
        raise CompileError(f"{name} must be from 0 to {count - 1}, got {value.value}")


def _check_flag(set_pipe: PipeType, wait_pipe: PipeType, event_id: Expr) -> None:
    _check_id(event_id, "event_id", 8)
    if set_pipe is wait_pipe:
        raise CompileError(
            f"a flag joins two different pipes, got {set_pipe.name} twice",
            fix="use that pipe's barrier",
        )


def _check_cross_core(event_id: Expr, mode: CrossCoreSyncMode) -> None:
    _check_id(event_id, "event_id", 32 if mode is CrossCoreSyncMode.UNICAST_BLOCK else 16)


@op("flag", lambda args: args["set_pipe"])
def sync_src(*, set_pipe: PipeType, wait_pipe: PipeType, event_id: Index) -> None:
    """Sets a one-bit flag for `wait_pipe` once the earlier work on `set_pipe` has finished."""
    _check_flag(set_pipe, wait_pipe, event_id)


@op("flag", lambda args: args["wait_pipe"])
def sync_dst(*, set_pipe: PipeType, wait_pipe: PipeType, event_id: Index) -> None:
    """Holds `wait_pipe` until the matching `sync_src` has set the flag, and clears it."""
    _check_flag(set_pipe, wait_pipe, event_id)


@op("cross_core", lambda args: args["pipe"])
def set_cross_core(
    *, pipe: PipeType, event_id: Index, sync_mode: CrossCoreSyncMode = _INTRA_BLOCK
) -> None:
    """Signals other cores once the earlier work on `pipe` has finished.

    By default a cube core signals both of its vector cores, and a vector core its cube core.
    """
    _check_cross_core(event_id, sync_mode)


@op("cross_core", lambda args: args["pipe"])
def wait_cross_core(
    *, pipe: PipeType, event_id: Index, sync_mode: CrossCoreSyncMode = _INTRA_BLOCK
) -> None:
    """Holds `pipe` until signalled. By default a cube core needs a signal from each vector core."""
    _check_cross_core(event_id, sync_mode)


@op("sync_all", PipeType.S)
def sync_all(*, core_type: SyncCoreType = SyncCoreType.MIX) -> None:
    """Drains this core's pipes, and waits until all cores of `core_type`, in every block, have.

    All blocks must be running at once, so `block_dim` cannot exceed the chip's count of cores.
    """


@op("mutex", lambda args: args["pipe"])
def mutex_lock(*, pipe: PipeType, mutex_id: Index) -> None:
    """Holds `pipe` until all who locked this id earlier have unlocked it."""
    _check_id(mutex_id, "mutex_id", MUTEX_COUNT)


@op("mutex", lambda args: args["pipe"])
def mutex_unlock(*, pipe: PipeType, mutex_id: Index) -> None:
    """Unlocks an id once the earlier work on `pipe` has finished."""
    _check_id(mutex_id, "mutex_id", MUTEX_COUNT)


@op("barrier", PipeType.S)
def bar_all() -> None:
    """Waits for every pipe of this core to drain."""


@op("barrier", PipeType.M)
def bar_m() -> None:
    """Finishes the earlier work on pipe M before it starts more."""


@op("barrier", PipeType.MTE1)
def bar_mte1() -> None:
    """Finishes the earlier work on pipe MTE1 before it starts more."""


@op("barrier", PipeType.MTE2)
def bar_mte2() -> None:
    """Finishes the earlier loads before more start. Two loads into one address need it."""


@op("barrier", PipeType.MTE3)
def bar_mte3() -> None:
    """Finishes the earlier work on pipe MTE3 before it starts more."""


@op("barrier", PipeType.FIX)
def bar_fix() -> None:
    """Finishes the earlier work on pipe FIX before it starts more."""


def joins_blocks(call: Op) -> bool:
    return "core_type" in call.args or call.args.get("sync_mode") is CrossCoreSyncMode.INTER_BLOCK


def synchronizes_blocks(kernel: Kernel) -> bool:
    statements = (statement for program in kernel.programs for statement in walk(program.body))
    return any(isinstance(call, Op) and joins_blocks(call) for call in statements)
