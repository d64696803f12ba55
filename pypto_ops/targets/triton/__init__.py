"""Generated Triton: compiled for CUDA tensors, and interpreted for CPU ones.

Only a launch imports Triton, so source can be written without it.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

from pypto_ops.errors import ToolchainError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.nodes import Kernel
from pypto_ops.targets.base import MAX_BLOCK_DIM, Executable
from pypto_ops.targets.triton.codegen import generate


class TritonTarget:
    name = "triton"
    device_types: tuple[str, ...] = ("cuda", "cpu")
    has_ascend_buffers = False

    def workers(self, core: CoreKind) -> int:
        """A GPU schedules blocks by itself, so each piece of work gets a block of its own."""
        return MAX_BLOCK_DIM

    def emit(self, kernel: Kernel) -> str:
        return generate(kernel, None).source

    def emit_for(self, kernel: Kernel, values: Sequence[Any], block_dim: int) -> str:
        return generate(kernel, [*values, block_dim]).source

    def build(self, kernel: Kernel, timeout: float) -> Executable:
        require_triton()
        from pypto_ops.targets.triton.executable import TritonExecutable

        return TritonExecutable(kernel)


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise ToolchainError("the triton target needs Triton. Run: pip install 'pypto-ops[triton]'")
