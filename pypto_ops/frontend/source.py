"""A Python function's syntax tree, with the file positions of its nodes."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import weakref
from collections import ChainMap
from types import FunctionType
from typing import Any

from pypto_ops.errors import CompileError, Location
from pypto_ops.frontend import texts
from pypto_ops.frontend.dependencies import Dependencies, is_same
from pypto_ops.ir.vf import vf

# The newest function that each `def` has made, keyed by its code and its closure's cells.
_latest: weakref.WeakValueDictionary[Any, Source] = weakref.WeakValueDictionary()


def parse(text: str) -> ast.Module:
    with texts.compiling:
        return ast.parse(text)


class Source:
    """Captures the text and the closure now, as Huawei's compiler does. Globals are read later."""

    def __init__(self, function: FunctionType):
        self._code = code = function.__code__
        self._lines, self._first_line = texts.lines_of(function), code.co_firstlineno
        self.function = function
        self.tree = self._parse()
        self.local_names = frozenset(code.co_varnames + code.co_cellvars)
        self._closure = _closure_values(function)
        # When a loop defines a kernel again, it has changed the captured variables for the new
        # kernel. The earlier kernel keeps its own values, and that is not an error.
        self._is_from_earlier_iteration = False
        if function.__closure__:
            place = (code, *map(id, function.__closure__))
            if (earlier := _latest.get(place)) and earlier.function is not function:
                earlier._is_from_earlier_iteration = True
            _latest[place] = self

    def _parse(self) -> ast.FunctionDef:
        # An enclosing `if` lets an indented function parse with its columns unchanged.
        indented = "".join(self._lines[:1])[:1].isspace()
        header = "if True:\n" if indented else "\n"
        node = None
        with contextlib.suppress(
            SyntaxError, IndexError
        ):  # the lines around a lambda need not parse
            node = parse(header + "".join(self._lines)).body[0]
        if isinstance(node, ast.If):
            node = node.body[0]
        code = self.function.__code__
        if code.co_name == "<lambda>" or inspect.iscoroutinefunction(self.function):
            raise CompileError(f"{code.co_name} must be defined with a plain `def`")
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            raise CompileError(f"the source of {code.co_name} is not in {code.co_filename}")
        return node

    def locate(self, node: Any, caller: Location | None = None) -> Location:
        row = node.lineno - 2
        text = self._lines[row].rstrip("\r\n")
        column = len(text.encode()[: node.col_offset].decode()) + 1
        file = self.function.__code__.co_filename
        return Location(file, self._first_line + row, column, text, caller)

    def dependencies(self) -> Dependencies:
        return Dependencies([self.function, *self._closure.values()])

    def outer_names(self, specialization: dict[str, Any]) -> ChainMap[str, Any]:
        closure = _closure_values(self.function)
        self._check_unchanged(closure)
        # The closure is read again, to find the names that were assigned after the function was
        # defined.
        return ChainMap(
            specialization,
            self._closure,
            closure,
            self.function.__globals__,
            {"vf": vf},
            vars(builtins),
        )

    def _check_unchanged(self, closure: dict[str, Any]) -> None:
        """Refuses a changed capture: Python uses its new value, and Huawei's compiler the old."""
        name = self.function.__name__
        if self.function.__code__ is not self._code:
            raise CompileError(f"the code of {name} has been replaced", fix=f"define {name} again")
        for variable, value in closure.items():
            captured = self._closure.get(variable, value)
            if not self._is_from_earlier_iteration and not is_same(value, captured):
                raise CompileError(
                    f"{variable} has changed since {name} was defined",
                    fix=f"define {name} again, or pass {variable} as an argument or a tiling key",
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
