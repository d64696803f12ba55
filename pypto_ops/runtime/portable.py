"""Copies kernels, and the modules that they use, into a package that needs only `pypto_pro`."""

from __future__ import annotations

import ast
import importlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LIBRARY = "pypto_ops.kernels"
_GENERATED = "pypto_generated_"
_REWRITES = {
    r"^from pypto_ops\.kernels\.\w+\.(\w+) import": r"from .\1 import",
    r"^(from|import) pypto_ops\.(language|runtime)\b": r"\1 pypto_pro.\2",
    r"^(FOR_HUAWEIS_COMPILER =) False": r"\1 True",
}


def is_portable(kernel: Callable[..., Any]) -> bool:
    """Whether it is the library's or the backend's."""
    return kernel.__module__.startswith((f"{_LIBRARY}.", _GENERATED))


def name_of_copy(module: str) -> str:
    return module.rpartition(".")[2].removeprefix("pypto_")


def portable_package(kernels: Iterable[Callable[..., Any]]) -> dict[str, str]:
    """The text of each file, by name. The package is flat."""
    pending = {name_of_copy(kernel.__module__): _source_of(kernel) for kernel in kernels}
    files = {"__init__.py": ""}
    while pending:
        name, source = pending.popitem()
        for module in _library_imports(source):
            if f"{name_of_copy(module)}.py" not in files:
                pending[name_of_copy(module)] = inspect.getsource(importlib.import_module(module))
        for pattern, replacement in _REWRITES.items():
            source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
        files[f"{name}.py"] = source
    return files


def _source_of(kernel: Callable[..., Any]) -> str:
    source = "".join(linecache.getlines(inspect.unwrap(kernel).__code__.co_filename))
    if not kernel.__module__.startswith(_GENERATED):
        return source
    # Huawei's compiler builds in a folder of the kernel's name. Were that shared, one process
    # could compile the source that another had just written there.
    return source.replace("\n@pl.jit(", f'\n@pl.jit(name="{name_of_copy(kernel.__module__)}", ')


def _library_imports(source: str) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_LIBRARY):
            yield str(node.module)
