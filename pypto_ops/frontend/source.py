"""A Python function's syntax tree, with the way back to its file."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
from collections import ChainMap
from types import FunctionType
from typing import Any

from pypto_ops.errors import CompileError, Location
from pypto_ops.ir.vf import vf
from pypto_ops.locks import new_lock

_parsing = new_lock()


def parse(text: str) -> ast.Module:
    """In Python 3.11, `ast.parse` raises a SystemError if another thread's call interrupts it."""
    with _parsing:
        return ast.parse(text)


class Source:
    """Reads the text and the closure's values now. Globals stay live."""

    def __init__(self, function: FunctionType):
        code = function.__code__
        try:
            self._lines, self._first_line = inspect.getsourcelines(code)
        except OSError:
            raise CompileError(
                f"the source of {function.__name__} is not available",
                fix="define kernels and their helpers in a file or a notebook cell",
            ) from None
        self.function = function
        self.tree = self._parse()
        self.local_names = frozenset(code.co_varnames + code.co_cellvars)
        self._closure = _closure_values(function)

    def _parse(self) -> ast.FunctionDef:
        # An enclosing `if` lets an indented function parse with its columns unchanged.
        indented = self._lines[0][0].isspace()
        header = "if True:\n" if indented else "\n"
        node = None
        with contextlib.suppress(SyntaxError):  # the lines around a lambda need not parse
            node = parse(header + "".join(self._lines)).body[0]
        if isinstance(node, ast.If):
            node = node.body[0]
        code = self.function.__code__
        if code.co_name == "<lambda>" or inspect.iscoroutinefunction(self.function):
            raise CompileError(f"{code.co_name} must be defined with a plain `def`")
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            raise CompileError(
                f"{code.co_filename} has changed since it was imported", fix="reload it, or restart"
            )
        return node

    def locate(self, node: Any, caller: Location | None = None) -> Location:
        row = node.lineno - 2
        text = self._lines[row].rstrip("\r\n")
        column = len(text.encode()[: node.col_offset].decode()) + 1
        file = self.function.__code__.co_filename
        return Location(file, self._first_line + row, column, text, caller)

    def outer_names(self, specialization: dict[str, Any]) -> ChainMap[str, Any]:
        # The second look at the closure finds what was defined after the function.
        return ChainMap(
            specialization,
            self._closure,
            _closure_values(self.function),
            self.function.__globals__,
            {"vf": vf},
            vars(builtins),
        )


def _closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def assigned_names(node: ast.AST) -> list[str]:
    stores = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return list(dict.fromkeys(name.id for name in stores))
