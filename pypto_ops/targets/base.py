"""What the runtime needs from a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel

MAX_BLOCK_DIM = 65535
# PyTorch gives an empty tensor a null pointer, which a kernel would take for None.
EMPTY_ADDRESS = 512


class Place(NamedTuple):
    """Where a tensor starts, and the memory that it may reach, in bytes from a slot's address."""

    slot: int
    start: int
    begin: int
    end: int


class Packed(NamedTuple):
    """A launch's arguments as its entry reads them, but for the addresses of slots."""

    cells: bytes
    patches: list[
        tuple[int, int]
    ]  # the offset of a cell, and the slot whose address is to be added


class PackedValues:
    """The values of a launch in a graph's plan: a sequence that makes each tensor on demand."""

    __slots__ = ("cells", "stream_handle")
    cells: int | None  # the address of what `pack` gave, with its patches made
    stream_handle: int  # on an NPU, whose device is then the current one


class Executable(Protocol):
    """It may also have `pack(values, block_dim, places) -> Packed | None`, for graphs' plans.

    `places` has a `Place` for the position of each tensor, or None if the tensor is empty.
    If it also has `launch_row(executables, address)`, that runs many packed launches in one call.
    """

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        """Runs the kernel on one value per parameter: a tensor or None, a number, or a list."""


class Target(Protocol):
    name: str
    device_types: tuple[str, ...]

    def workers(self, core: CoreKind) -> int:
        """How many blocks of this kind run at once. A mixed block counts as a cube block."""

    def emit(self, kernel: Kernel) -> str:
        """The source code that `build` compiles."""

    def build(self, kernel: Kernel, timeout: float) -> Executable: ...


@runtime_checkable
class Specializing(Protocol):
    """A target whose code also depends on a launch's sizes."""

    def emit_for(self, kernel: Kernel, values: Sequence[Any], block_dim: int) -> str: ...
