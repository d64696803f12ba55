"""Copies kernels, and the modules that they use, into a package that needs only `pypto_pro`."""

from __future__ import annotations

import ast
import importlib
import inspect
import linecache
import re
from collections.abc import Iterator, Sequence

from pypto_ops.errors import LaunchError
from pypto_ops.runtime.emit import Variant

_LIBRARY = "pypto_ops.kernels"
_GENERATED = "pypto_generated_"
_REWRITES = {
    r"^from pypto_ops\.kernels\.?(\w*) import": r"from .\1 import",
    r"^(from|import) pypto_ops\.(language|runtime)\b": r"\1 pypto_pro.\2",
    r"^(FOR_HUAWEIS_COMPILER =) False": r"\1 True",
}


def portable_package(variants: Sequence[Variant]) -> dict[str, str]:
    """The text of each file, by name. A script's own kernels are left where they are."""
    pending = {}
    for variant in variants:
        function = inspect.unwrap(variant.launcher.kernel)
        if function.__module__.startswith((_LIBRARY, _GENERATED)):
            name = function.__module__.rpartition(".")[2].removeprefix("pypto_")
            pending[name] = "".join(linecache.getlines(function.__code__.co_filename))
    if not pending:
        raise LaunchError("none of these kernels is the library's or the backend's")

    files = {"__init__.py": ""}
    while pending:
        name, source = pending.popitem()
        for module in _library_imports(source):
            if f"{module}.py" not in files:
                pending[module] = inspect.getsource(importlib.import_module(f"{_LIBRARY}.{module}"))
        for pattern, replacement in _REWRITES.items():
            source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
        files[f"{name}.py"] = source
    return files


def _library_imports(source: str) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module == _LIBRARY:
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_LIBRARY):
            yield str(node.module).rpartition(".")[2]
