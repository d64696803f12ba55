"""`PYPTO_ASCEND_COMPILER=huawei`: Huawei's own `pypto_pro` builds and launches our kernels.

It is given the copy that `emit --target pypto` writes, and is called only as its manual describes.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pypto_ops.errors import LaunchError, ToolchainError
from pypto_ops.ir import nodes
from pypto_ops.ir.dtypes import DataType
from pypto_ops.locks import new_lock
from pypto_ops.runtime.huawei_kernels import unguarded
from pypto_ops.runtime.kernel import BUILDERS, Kernel
from pypto_ops.runtime.parameters import Binding, Parameter, TilingParameter
from pypto_ops.runtime.portable import (
    AS_COPIED,
    is_ours,
    name_in_table,
    name_of_copy,
    portable_modules,
)
from pypto_ops.runtime.portable.tiles import TABLE_MODULE, Sites
from pypto_ops.targets.ascend import device
from pypto_ops.targets.ascend.executable import launch_device
from pypto_ops.targets.base import Executable, Target
from pypto_ops.targets.compiler import CompilerFailed

VARIABLE = "PYPTO_ASCEND_COMPILER"
ADVICE = f"{VARIABLE}=huawei builds our kernels with Huawei's own pypto_pro instead."
_PACKAGE = "pypto_ops_for_huawei"
# Huawei's launcher compiles at a variant's first launch, and takes no lock of its own.
_first_launch = new_lock()


def is_chosen() -> bool:
    choice = os.environ.get(VARIABLE) or "pypto-ops"
    if choice not in ("pypto-ops", "huawei"):
        raise ToolchainError(f"{VARIABLE} must be pypto-ops or huawei, got {choice!r}")
    return choice == "huawei"


def language() -> ModuleType:
    """Huawei's `pypto_pro.language`."""
    fix = "Install Huawei's PyPTO, which comes with CANN, and source CANN's set_env.sh"
    try:
        module = importlib.import_module("pypto_pro.language")
    except (ImportError, OSError, RuntimeError) as error:
        raise ToolchainError(
            f"{VARIABLE}=huawei, but pypto_pro does not import: {error}. {fix}."
        ) from error
    if module.__name__ == "pypto_ops.language":
        raise ToolchainError(
            f"{VARIABLE}=huawei, but the pypto_pro here is only pypto-ops under that name. {fix}."
        )
    return module


def describe() -> str:
    """Names the compiler that is chosen, or raises the reason why it cannot be used."""
    if not is_chosen():
        return f"pypto-ops. {ADVICE}"
    return f"Huawei's pypto_pro, in {Path(str(language().__file__)).parents[1]}"


def register() -> None:
    BUILDERS["ascend"] = build


def build(
    target: Target,
    kernel: Kernel,
    translated: nodes.Kernel,
    key: dict[str, int],
    dtypes: dict[str, DataType],
) -> Executable:
    """For the `ascend` target. A user's kernel stays with the compiler that it imports."""
    if is_chosen() and is_ours(kernel):
        if device.has_real_npu():
            device.require_ascend_950()
        return HuaweiExecutable(kernel, translated, key, dtypes)
    try:
        return target.build(translated, kernel._options.compile_timeout)
    except CompilerFailed as error:
        if is_ours(kernel):
            error.args = (f"{str(error).rstrip()}\n{ADVICE}",)
        raise


class HuaweiExecutable:
    def __init__(
        self,
        kernel: Kernel,
        translated: nodes.Kernel,
        key: dict[str, int],
        dtypes: dict[str, DataType],
    ):
        self._kernel = kernel
        self._name = translated.name
        self._value_names = [param.name for param in translated.params]
        self._key = key
        self._dtypes = dtypes
        self._language = language()
        self._their_dtypes = {x: getattr(self._language, f"DT_{t.name}") for x, t in dtypes.items()}
        self._is_built = False

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        npu = device.npu()
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        # Huawei's launcher takes the current device's stream, and copies TilingData on it.
        with npu.device(launch_device(self._name, tensors, stream).index), npu.stream(stream):
            if npu.is_current_stream_capturing():
                raise LaunchError(
                    f"{self._name}: a graph cannot capture a launch under {VARIABLE}=huawei, "
                    "because Huawei's launcher waits for its copy of the TilingData"
                )
            if stream is not None:
                for tensor in tensors:
                    tensor.record_stream(stream)
            if self._is_built:
                return self._call(values, block_dim)
            with _first_launch:
                self._add_to_table()
                try:
                    self._call(values, block_dim)
                except Exception as error:  # Huawei's errors have no base class in common
                    raise ToolchainError(
                        f"Huawei's pypto_pro could not build and launch {self._name}: {error}"
                    ) from error
                self._is_built = True

    def _add_to_table(self) -> None:
        """Gives the copy the addresses and mutex ids of this variant's tiles."""
        _kernel_copy(self._kernel)
        table = importlib.import_module(f"{_PACKAGE}.{TABLE_MODULE}")
        variant = (name_in_table(self._kernel), *self._key.values(), *self._their_dtypes.values())
        translated = self._kernel._translate(self._key | AS_COPIED, Binding(self._dtypes))
        table.define([variant], Sites().layout(self._kernel, translated))

    def _call(self, values: Sequence[Any], block_dim: int) -> None:
        copy = _kernel_copy(self._kernel)
        by_name = dict(zip(self._value_names, values, strict=True))
        args = [_argument(parameter, by_name) for parameter in self._kernel._signature.parameters]
        choices = [choice for choice in (self._key, self._their_dtypes) if choice]
        unguarded(copy[(None, block_dim, *choices)])(*args)


def _argument(parameter: Parameter, values: dict[str, Any]) -> Any:
    if not isinstance(parameter, TilingParameter):
        return values[parameter.name]
    fields = {name: values[f"{parameter.name}.{name}"] for name, _, _ in parameter.fields}
    return _copy_of(parameter.cls)(**fields)


@functools.cache
def _kernel_copy(kernel: Kernel) -> Any:
    """The copy is in files, since Huawei's front end reads its source from them."""
    for name, text in portable_modules([kernel]).items():
        Path(_package_folder().name, name).write_text(text, encoding="utf-8")
    importlib.invalidate_caches()
    return _copy_of(kernel)


def _copy_of(original: Any) -> Any:
    module = importlib.import_module(f"{_PACKAGE}.{name_of_copy(original.__module__)}")
    return getattr(module, original.__name__)


@functools.cache
def _package_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix=f"{_PACKAGE}-")
    package = importlib.util.module_from_spec(ModuleSpec(_PACKAGE, None, is_package=True))
    package.__path__ = [folder.name]
    sys.modules[_PACKAGE] = package
    return folder
