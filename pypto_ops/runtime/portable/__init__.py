"""Copies kernels, with the code that they use, into a package that needs only `pypto_pro`."""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pypto_ops.errors import CompileError
from pypto_ops.frontend.source import parse
from pypto_ops.runtime.portable import user_code
from pypto_ops.runtime.portable.tiles import TABLE_HEADER, TABLE_MODULE, Layout, Sites

if TYPE_CHECKING:
    from pypto_ops.runtime.emit import Variant
    from pypto_ops.runtime.kernel import Kernel

# Added to a tiling key, this makes a kernel translate as its copy does.
AS_COPIED = {"FOR_HUAWEIS_COMPILER": True}

_LIBRARY = "pypto_ops.kernels."
_GENERATED = "pypto_generated_"
_REWRITES = {
    r"^from pypto_ops\.kernels\.\w+\.(\w+) import": r"from .\1 import",
    r"^(from|import) pypto_ops\.(language|runtime)\b": r"\1 pypto_pro.\2",
    r"^(FOR_HUAWEIS_COMPILER =) False": r"\1 True",
}


def is_ours(kernel: Callable[..., Any]) -> bool:
    """Whether it is the library's or the backend's, and not a user's."""
    return kernel.__module__.startswith((_LIBRARY, _GENERATED))


def name_of_copy(module: str) -> str:
    if module.startswith((_LIBRARY, _GENERATED)):
        return module.rpartition(".")[2].removeprefix("pypto_")
    return user_code.name_of_copy(module)


def name_in_table(kernel: Kernel) -> str:
    function = inspect.unwrap(kernel)
    return f"{name_of_copy(function.__module__)}.{function.__name__}"


def portable_package(variants: list[Variant]) -> dict[str, str]:
    """The text of each file, by name. The package is flat."""
    files = portable_modules(dict.fromkeys(variant.launcher.kernel for variant in variants))
    rows_by_sites = defaultdict(list)
    for row, layout in _layouts(variants).items():
        sites = "".join(f"    {site}: {slots},\n" for site, slots in layout.items())
        rows_by_sites[sites].append(f"    ({row},),\n")
    for sites, rows in rows_by_sites.items():
        files[f"{TABLE_MODULE}.py"] += f"\n\ndefine([\n{''.join(rows)}], {{\n{sites}}})\n"
    return files


def portable_modules(kernels: Iterable[Kernel]) -> dict[str, str]:
    """As `portable_package`, but the table of tiles lists no variant yet."""
    kernels = list(kernels)
    pending = user_code.excerpts(kernel for kernel in kernels if not is_ours(kernel))
    for function in map(inspect.unwrap, filter(is_ours, kernels)):
        pending[function.__module__] = _text_of(function.__code__.co_filename), function.__globals__

    files, sites = {"__init__.py": "", f"{TABLE_MODULE}.py": TABLE_HEADER}, Sites()
    while pending:
        module, (source, namespace) = pending.popitem()
        name = name_of_copy(module)
        for imported in _library_imports(source):
            if f"{name_of_copy(imported)}.py" not in files:
                names = vars(importlib.import_module(imported))
                pending[imported] = _text_of(names["__file__"]), names
        source = sites.rewrite(source, namespace, name)
        for pattern, replacement in _REWRITES.items():
            source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
        if module.startswith(_GENERATED):
            # Huawei's compiler builds in a folder of the kernel's name. Were that shared, one
            # process could compile the source that another had just written there.
            source = source.replace("\n@pl.jit(", f'\n@pl.jit(name="{name}", ')
        files[f"{name}.py"] = source
    return files


def _layouts(variants: list[Variant]) -> dict[str, Layout]:
    """Each variant's tiles, under the text that names the variant in the table."""
    layouts, sites = dict[str, Layout](), Sites()
    for variant in variants:
        launcher = variant.launcher
        dtypes = [f"pl.DT_{dtype.name}" for dtype in launcher.dtypes.values()]
        choices = [*map(str, launcher.key.values()), *dtypes]
        row = ", ".join([f'"{name_in_table(launcher.kernel)}"', *choices])
        as_copied = dataclasses.replace(launcher, key=launcher.key | AS_COPIED)
        translated = dataclasses.replace(variant, launcher=as_copied).translate()
        layout = sites.layout(launcher.kernel, translated)
        if layouts.setdefault(row, layout) != layout:
            raise CompileError(
                "its tiles' addresses depend on the shapes of its tensors",
                fix="choose the tiles' shapes by a tiling key",
            )
    return layouts


def _text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def _library_imports(source: str) -> Iterator[str]:
    for node in parse(source).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_LIBRARY):
            yield str(node.module)
