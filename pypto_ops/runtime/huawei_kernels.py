"""Kernels that Huawei's own `pypto_pro` made, as a user's are where CANN is installed.

Left alone, such a kernel would be launched on fake tensors, and would ignore the chosen target.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from pypto_ops.errors import LaunchError
from pypto_ops.runtime import tracing
from pypto_ops.runtime.selection import chosen_name

_MODULE = "pypto_pro.runtime.jit"
NOT_OURS = (
    "Huawei's pypto_pro made this kernel, and only Huawei's compiler can read it. Define it with "
    "`import pypto_ops.language as pl`, or start the script with `pypto-ops run`"
)


def is_huaweis(value: object) -> bool:
    return getattr(value, "__module__", None) == _MODULE


def guard() -> None:
    """Takes effect when Huawei's package is imported, or now if it has been."""
    if _MODULE in sys.modules:
        _guard_module(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _guard_module(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _guard_module(module: ModuleType) -> None:
    """The kernel's class is private, so it is known by its two forms of launch."""
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and {"__getitem__", "__call__"} <= vars(kind).keys():
            kind.__call__ = _guarded(kind.__call__)  # type: ignore[method-assign]
            kind.__getitem__ = _with_guarded_result(kind.__getitem__)  # type: ignore[index]


def _with_guarded_result(configure: Callable[..., Any]) -> Callable[..., Any]:
    return lambda kernel, config: _guarded(configure(kernel, config))


def _guarded(launch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launch)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if tracing.is_recording():
            raise LaunchError(tracing.NEEDS_AN_OP)
        if tracing.is_faking():
            return None
        if (name := chosen_name()) not in (None, "ascend"):
            raise LaunchError(f"the {name} target cannot run this launch. {NOT_OURS}")
        return launch(*args, **kwargs)

    return guarded
