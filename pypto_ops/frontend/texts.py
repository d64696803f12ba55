"""Finds the text that Python compiled a function from. Its file may have been edited since."""

from __future__ import annotations
import __future__

import contextlib
import inspect
import linecache
import os
import time
import warnings
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

from pypto_ops.errors import CompileError
from pypto_ops.frontend.dependencies import nested_code
from pypto_ops.locks import new_lock

# In Python 3.11, compiling raises a SystemError if another thread's compilation interrupts it.
compiling = new_lock()

_IMPORTED_AT = time.time()
_INHERITED_FLAGS = __future__.annotations.compiler_flag
# For each file, maps each code object that has been seen to the lines that it was compiled from.
_known: dict[str, dict[CodeType, list[str]]] = {}


def lines_of(function: FunctionType) -> list[str]:
    """The source lines of a function's definition."""
    code = function.__code__
    file = code.co_filename
    known = _known.setdefault(file, {})
    if (lines := known.get(code)) is None:
        linecache.checkcache(file)
        lines = linecache.getlines(file, function.__globals__)
        if not lines:
            raise CompileError(
                f"the source of {function.__name__} is not available",
                fix="define kernels and their helpers in a file or a notebook cell",
            )
        if _is_editable(file):
            known.update(dict.fromkeys(_code_in(lines, code), lines))
            if code not in known and not _was_rewritten(function):
                raise CompileError(
                    f"{file} has changed since {function.__name__} was imported from it",
                    fix="reload it, or restart",
                )
            known[code] = lines
    return inspect.getblock(lines[code.co_firstlineno - 1 :])


def _is_editable(file: str) -> bool:
    """Whether it is a real file. A notebook cell or a generated module is only in `linecache`."""
    entry = linecache.cache.get(file, ())
    return len(entry) == 4 and entry[1] is not None


def _code_in(lines: list[str], like: CodeType) -> list[CodeType]:
    flags = like.co_flags & _INHERITED_FLAGS
    # The import has already given the file's warnings.
    with compiling, contextlib.suppress(SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = compile("".join(lines), like.co_filename, "exec", flags, dont_inherit=True)
        return list(nested_code(module))
    return []


def _was_rewritten(function: FunctionType) -> bool:
    """Whether an import hook, such as pytest's, explains why its code is not that of its text."""
    is_plain = type(function.__globals__.get("__loader__")) is SourceFileLoader
    return not is_plain and os.stat(function.__code__.co_filename).st_ctime < _IMPORTED_AT
