"""Launching SIMT threads, and the indices of a thread in its launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.frontend import values
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.frontend.expressions import check_arguments
from pypto_ops.frontend.source import Source
from pypto_ops.frontend.statements import Function
from pypto_ops.ir import nodes as n
from pypto_ops.ir import scalars
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import CoreKind, MemorySpace, PipeType
from pypto_ops.ir.ops.table import is_tile
from pypto_ops.ir.ops.threads import WARP_SIZE
from pypto_ops.ir.tile_type import is_int
from pypto_ops.language import control

_UINT32 = DataType.UINT32
# The launch being translated, with its block's index and the number of blocks.
_running: ContextVar[tuple[n.Threads, n.Expr, n.Expr] | None] = ContextVar("threads", default=None)


class _Entry(values.Symbolic):
    def __init__(self, body: FunctionType, max_threads: int):
        self.__wrapped__ = body
        self.source = Source(body)
        self.max_threads = max_threads

    def __repr__(self) -> str:
        return f"<SIMT function {self.source.function.__name__}>"

    def __getitem__(self, threads: Any) -> Callable[..., None]:
        return intrinsic(lambda *args: launch(self, threads=threads, args=args))


def function(body: Any = None, /, *, max_threads: int | None = None) -> Any:
    """With `max_threads`, marks a function to `launch`. Without, marks a helper for one."""
    if max_threads is None:
        return body or (lambda helper: helper)
    if not is_int(max_threads) or not 1 <= max_threads <= n.MAX_THREADS:
        raise CompileError(f"max_threads must be from 1 to {n.MAX_THREADS}, got {max_threads!r}")
    return _Entry(body, max_threads) if body else lambda entry: _Entry(entry, max_threads)


@intrinsic
def launch(callee: Any, *, threads: int | Sequence[int], args: Sequence[Any]) -> None:
    """Runs `callee(*args)` once for each thread, on pipe V. `callee[threads](*args)` does the same.

    `threads` is a constant, or up to three. Threads compute on scalars and on the elements of
    tensors and Vec tiles, in no set order.
    """
    if not isinstance(callee, _Entry):
        raise CompileTypeError(f"expected a @pl.simt.function(max_threads=...), got {callee!r}")
    if builder().program.core is not CoreKind.VECTOR or _running.get():
        raise CompileError("threads are launched by a vector core, and not by other threads")
    shape = tuple(threads) if isinstance(threads, list | tuple) else (threads,)
    if not 1 <= len(shape) <= 3 or not all(is_int(size) and size > 0 for size in shape):
        raise CompileError(f"threads must be one to three positive constants, got {threads!r}")
    if math.prod(shape) > callee.max_threads:
        raise CompileError(f"{callee!r} takes {callee.max_threads} threads, got {math.prod(shape)}")
    if not isinstance(args, list | tuple):
        raise CompileTypeError(f"args must be a tuple, got {args!r}")

    def fixed(leaf: Any) -> Any:
        return builder().snapshot(leaf) if isinstance(leaf, n.Expr) else leaf

    bound = check_arguments(callee.source.function, values.map_leaves(fixed, list(args)), {})
    bound.apply_defaults()
    counter = n.Var(_UINT32, "thread")
    statement = n.Threads(builder().location, counter, (*shape, 1, 1)[:3], callee.max_threads, [])
    blocks = scalars.binary("*", control.get_block_num(), control.get_subblock_num())
    grid = [fixed(scalars.convert(x, _UINT32)) for x in (control.get_block_idx(), blocks)]
    token = _running.set((statement, grid[0], grid[1]))
    try:
        with builder().inside(statement.body):
            Function(callee.source, builder(), builder().location).translate(bound.arguments)
    finally:
        _running.reset(token)
    for inner in n.walk(statement.body):
        _move_to_threads(inner)
    builder().emit(statement)


def _move_to_threads(statement: n.Stmt) -> None:
    if any(isinstance(x, n.Array | n.ArrayItem | n.CoreQuery) for x in n.inputs_of(statement)):
        rule = "threads cannot use structs, arrays or core indices: pass the numbers as arguments"
        raise CompileError(rule, location=statement.location)
    if not isinstance(statement, n.Op) or statement.definition.name == "valid_size":
        return
    if statement.definition.family in ("team", "fence"):
        return
    container = statement.args.get("container")
    if container is None or (
        is_tile(container) and container.type.target_memory is not MemorySpace.Vec
    ):
        rule = (
            f"threads can only read and write elements, and cannot run {statement.definition.name}"
        )
        raise CompileError(rule, location=statement.location)
    statement.pipe = PipeType.V


def current_launch() -> tuple[n.Threads, n.Expr, n.Expr]:
    if (running := _running.get()) is None:
        raise CompileError("this can be called only inside a @pl.simt.function")
    return running


def _coordinates(*parts: Any) -> values.Record:
    numbers = (scalars.convert(scalars.scalar(part), _UINT32) for part in parts)
    return values.Record(dict(zip("xyz", numbers, strict=True)))


@intrinsic
def linear_thread_idx() -> Any:
    """This thread's number in its launch, with x varying fastest."""
    return current_launch()[0].counter


@intrinsic
def thread_idx() -> Any:
    """This thread's `.x`, `.y` and `.z`."""
    x, y, _ = current_launch()[0].shape
    thread = linear_thread_idx()
    row = scalars.binary("//", thread, x)
    return _coordinates(
        scalars.binary("%", thread, x), scalars.binary("%", row, y), scalars.binary("//", row, y)
    )


@intrinsic
def block_dim() -> Any:
    """The launch's counts of threads, as `.x`, `.y` and `.z`."""
    return _coordinates(*current_launch()[0].shape)


@intrinsic
def block_idx() -> Any:
    """This vector core's index as `.x`. `.y` and `.z` are 0."""
    return _coordinates(current_launch()[1], 0, 0)


@intrinsic
def grid_dim() -> Any:
    """The number of vector cores as `.x`. `.y` and `.z` are 1."""
    return _coordinates(current_launch()[2], 1, 1)


@intrinsic
def warp_size() -> Any:
    """The number of threads in a warp, 32."""
    return scalars.constant(WARP_SIZE, _UINT32)
