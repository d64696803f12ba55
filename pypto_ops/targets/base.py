"""What the runtime needs from a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel

MAX_BLOCK_DIM = 65535
# PyTorch gives an empty tensor a null pointer, which a kernel would take for None.
EMPTY_ADDRESS = 512


class Executable(Protocol):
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
