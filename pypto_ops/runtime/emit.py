"""`pypto_ops.emit`."""

from __future__ import annotations

from typing import Any

from pypto_ops.errors import LaunchTypeError
from pypto_ops.ir.printer import format_kernel
from pypto_ops.runtime.kernel import Kernel, Launcher
from pypto_ops.runtime.selection import target_named


def emit(kernel: Kernel | Launcher, *args: Any, target: str) -> str:
    """The code that a launch with these arguments would compile. It runs no compiler.

    Args:
        kernel: A kernel, or one with its brackets filled in, as `kernel[None, n, key]`.
        args: As for a launch. Only shapes and dtypes matter, so meta tensors will do.
        target: A target's name, or `"ir"`.
    """
    launcher = kernel[None, 1] if isinstance(kernel, Kernel) else kernel
    if not isinstance(launcher, Launcher):
        raise LaunchTypeError(f"emit takes a @pl.jit kernel, got {kernel!r}")
    write = format_kernel if target == "ir" else target_named(target).emit
    return write(launcher.translate(*args))
