"""`pl.jit`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from pypto_ops.errors import CompileError, CompileTypeError
from pypto_ops.language.pipeline import PipelineConfig
from pypto_ops.runtime.kernel import Kernel, Options
from pypto_ops.runtime.tilingkey import TilingKey

_DEFAULT_COMPILE_TIMEOUT = 600


@overload
def jit(function: Callable[..., None], /) -> Kernel:
    """Makes a function a kernel, which is compiled when it is first launched."""


@overload
def jit(
    *,
    arch: str | None = None,
    auto_mutex: bool = True,
    compile_timeout: float | None = None,
    name: str | None = None,
    tiling_key: type | None = None,
    pipeline: PipelineConfig | None = None,
    datatype: dict[str, str] | None = None,
    timeout: float | None = None,
) -> Callable[[Callable[..., None]], Kernel]: ...


def jit(
    function: Any = None,
    /,
    *,
    arch: str | None = None,
    auto_mutex: bool = True,
    compile_timeout: float | None = None,
    name: str | None = None,
    tiling_key: type | None = None,
    pipeline: PipelineConfig | None = None,
    datatype: dict[str, str] | None = None,
    timeout: float | None = None,
) -> Any:
    """Makes a function a kernel, which is compiled when it is first launched.

    Args:
        arch: The Ascend 950, as `"a5"`, `"3510"` or None.
        auto_mutex: Whether each op locks the mutex ids of its tiles.
        compile_timeout: Seconds that the compiler may take, 600 by default.
        name: The name in messages and in the cache, by default the function's.
        tiling_key: A class of `TilingKeyField`s. Each choice of values is compiled apart.
        pipeline: A `pl.pipeline.PipelineConfig`, to overlap the stages of a loop.
        datatype: Maps parameters to names that stand, in the kernel, for dtypes chosen at launch.
        timeout: An older name for `compile_timeout`.
    """
    if arch not in (None, "a5", "3510"):
        raise CompileError(f'arch must be "a5" or None, got {arch!r}')
    if not isinstance(pipeline, PipelineConfig | None):
        raise CompileTypeError(f"pipeline must be a pl.pipeline.PipelineConfig, got {pipeline!r}")
    if not isinstance(auto_mutex, bool):
        raise CompileTypeError(f"auto_mutex must be True or False, got {auto_mutex!r}")
    timeout = next(t for t in (compile_timeout, timeout, _DEFAULT_COMPILE_TIMEOUT) if t is not None)
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise CompileError(f"compile_timeout must be a positive number of seconds, got {timeout!r}")
    if not isinstance(name, str | None):
        raise CompileTypeError(f"name must be a string, got {name!r}")
    names = {} if datatype is None else datatype
    if not isinstance(names, dict) or not all(isinstance(x, str) for x in names.values()):
        raise CompileTypeError(f"datatype must map parameters to names, got {datatype!r}")
    key = None if tiling_key is None else TilingKey(tiling_key)

    def decorate(body: Any, callers: int = 1) -> Any:
        if isinstance(body, Kernel) or _is_host_function(body):
            return body
        if not isinstance(body, FunctionType):
            raise CompileTypeError(f"jit decorates a function, got {body!r}")
        preloads = pipeline._preloads() if pipeline else ()
        options = Options(name or body.__name__, auto_mutex, timeout, key, dict(names), preloads)
        return Kernel(body, options, dict(sys._getframe(callers).f_locals))

    return decorate if function is None else decorate(function, callers=2)


def inline(function: Any) -> Any:
    """Changes nothing: every helper is inlined."""
    return function


def _is_host_function(function: Any) -> bool:
    """Huawei's `jit` leaves alone a function that has parameters, and no type on any of them."""
    if not isinstance(function, FunctionType):
        return False
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return bool(parameters) and all(p.annotation is p.empty for p in parameters)
