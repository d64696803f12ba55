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

import torch
from torch.compiler import is_dynamo_compiling

from pypto_ops._torch import graph_break
from pypto_ops.errors import LaunchError
from pypto_ops.runtime import tracing
from pypto_ops.runtime.selection import chosen_name
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import is_abstract

_MODULE = "pypto_pro.runtime.jit"
NOT_OURS = (
    "Huawei's pypto_pro made this kernel, and only Huawei's compiler can read it. Define it with "
    "`import pypto_ops.language as pl`, or start the script with `pypto-ops run`"
)
launched: set[str] = set()  # the kernels' names, so that what lists launches can say what it lacks


def is_huaweis(value: object) -> bool:
    return getattr(value, "__module__", None) == _MODULE


def unguarded(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """For a launch that our own runtime has checked and counted."""
    return getattr(launcher, "__wrapped__", launcher)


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
            _guard_class(kind)


def _guard_class(kind: Any) -> None:
    """As with our own kernels, Dynamo breaks its graph at a launch, and does not look inside."""
    call, configure = kind.__call__, kind.__getitem__

    @functools.wraps(call)
    @tracing.skipped_by_dynamo
    def guarded_call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        _break_graph()
        return _guarded(kernel, functools.partial(call, kernel))(*args, **kwargs)

    @functools.wraps(configure)
    @tracing.skipped_by_dynamo
    def guarded_configure(kernel: Any, config: Any) -> Callable[..., Any]:
        _break_graph()
        return _guarded(kernel, configure(kernel, config))

    kind.__call__, kind.__getitem__ = guarded_call, guarded_configure


def _break_graph() -> None:
    if is_dynamo_compiling():
        graph_break(msg=tracing.NEEDS_AN_OP)


def _guarded(kernel: Any, launch: Callable[..., Any]) -> Callable[..., Any]:
    name = kernel.__name__

    @functools.wraps(launch)
    @tracing.skipped_by_dynamo
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _break_graph()
        if tracing.is_recording():
            raise LaunchError(f"{name}: {tracing.NEEDS_AN_OP}")
        if tracing.is_faking():
            return None
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if any(map(is_abstract, tensors)):
            if all(map(is_abstract, tensors)):
                return None
            raise LaunchError(f"{name}: there are real tensors beside meta or fake ones")
        # Given only CPU tensors, the NPU would follow the host's addresses.
        is_on_cpu = bool(tensors) and all(x.is_cpu for x in tensors)
        if (target := chosen_name() or ("cpu" if is_on_cpu else "ascend")) != "ascend":
            raise LaunchError(f"the {target} target cannot run {name}. {NOT_OURS}")
        launched.add(name)
        tally.launches += 1
        return launch(*args, **kwargs)

    return guarded
