"""Writes out the addresses and mutex ids of the tiles in a copy for Huawei's compiler.

One declaration serves many tiles: a helper is called from several places, and in several variants.
So the copy looks its addresses up in a table, which our own compiler fills for each variant.

A *site* is a declaration together with the chain of calls that reaches it. A function's sites,
including those of the helpers that it calls, are numbered in the order of its text. The copy
passes each such helper the number of its first site.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

from pypto_ops.errors import CompileError, Location
from pypto_ops.frontend.dependencies import is_users
from pypto_ops.frontend.source import parse
from pypto_ops.ir import nodes

if TYPE_CHECKING:
    from pypto_ops.runtime.kernel import Kernel

TABLE_MODULE = "tile_table"
TABLE_HEADER = '''\
"""The addresses and mutex ids of the kernels' tiles. Only the variants listed here can be built.

A site is a tile's declaration together with the calls that reach it. A kernel looks up the number
of its first site, and passes each helper the number of the helper's first.
"""

import pypto_pro.language as pl

SITE_ADDRS, SITE_IDS = {}, {}  # addresses and mutex ids, with an entry for each slot


class FirstSites(list):
    """Pairs of a variant and its first site. A dict cannot hold them, as dtypes have no hash."""

    def __getitem__(self, variant):
        for known, first in self:
            if known == variant:
                return first
        raise KeyError(f"the variant {variant} is not in {__file__}")


FIRST_SITE = FirstSites()


def define(variants, sites):
    """A variant is a kernel's name, then its tiling key, then its dtypes."""
    first = max(SITE_ADDRS, default=-1) + 1
    FIRST_SITE.extend((variant, first) for variant in variants)
    for site, (addrs, mutex_ids) in sites.items():
        SITE_ADDRS[first + site], SITE_IDS[first + site] = addrs, mutex_ids
'''

# For each site of one variant, the slots' addresses and their mutex ids.
Layout = dict[int, tuple[list[int], list[int | list[int]]]]
_Edit = tuple[tuple[int, int], tuple[int, int], str]  # the start, the end and the new text
_ADDED_NAMES = {"_site", "FIRST_SITE", "SITE_ADDRS", "SITE_IDS"}
_DECLARATIONS = ("make_tile", "make_tile_group")


@dataclass(frozen=True)
class _Call:
    """A declaration, or a call of a helper that reaches some. `site` is the first of them."""

    node: ast.Call
    callee: FunctionType
    site: int


class Sites:
    """Numbers the sites of functions, and remembers those that it has numbered."""

    def __init__(self) -> None:
        self._trees: dict[str, ast.Module] = {}
        self._numbered: dict[FunctionType, tuple[list[_Call], int] | None] = {}

    def layout(self, kernel: Kernel, translated: nodes.Kernel) -> Layout:
        layout: Layout = {}
        for group in translated.declarations:
            site = self._site_of(inspect.unwrap(kernel), group.location)
            addresses = list(group.addresses)
            ids = [x[0] if len(x) == 1 else list(x) for x in group.mutex_ids if x]
            # The other kind of core may declare it too. One that does not use it has no ids.
            other_addresses, other_ids = layout.get(site, (addresses, ids))
            if other_addresses != addresses or (ids and other_ids and ids != other_ids):
                raise CompileError(
                    "this declaration makes several different tiles",
                    fix="declare each in a call of its own",
                    location=group.location,
                )
            layout[site] = addresses, ids or other_ids
        return dict(sorted(layout.items()))

    def rewrite(self, source: str, namespace: dict[str, Any], module: str) -> str:
        """A module's source, with its tiles taken from the table. `module` names the copy."""
        tree, lines, edits = parse(source), source.encode().splitlines(keepends=True), list[_Edit]()
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                edits += self._edits(node, namespace[node.name], module, lines)
        if not edits:
            return source
        if taken := _ADDED_NAMES & {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}:
            raise CompileError(f"the copy needs the name {min(taken)} for itself", fix="rename it")
        end = max(_end(x) for x in tree.body if isinstance(x, ast.Import | ast.ImportFrom))
        imports = f"\nfrom .{TABLE_MODULE} import FIRST_SITE, SITE_ADDRS, SITE_IDS"
        return _apply(lines, [*edits, (end, end, imports)])

    def _edits(
        self, node: ast.FunctionDef, value: Any, module: str, lines: list[bytes]
    ) -> Iterator[_Edit]:
        calls, _ = self._number(inspect.unwrap(value), node)
        if not calls:
            return
        first = "_site"
        if options := getattr(value, "_options", None):
            choices = [*getattr(options.tiling_key, "fields", ()), *options.datatype.values()]
            variant = ", ".join([f'"{module}.{node.name}"', *choices])
            if options.preloads:  # Huawei's pipeline transform cannot read a kernel's locals
                first = f"FIRST_SITE[{variant},]"
            else:
                yield _first_statement(node, f"_site = FIRST_SITE[{variant},]", lines)
        else:
            start = node.lineno, node.col_offset + len(f"def {node.name}(")
            yield start, start, "_site, " if ast.unparse(node.args) else "_site"
        for call in calls:
            site = f"{first} + {call.site}" if call.site else first
            if _is_declaration(call.callee):
                start = call.node.lineno, call.node.col_offset
                yield start, _end(call.node), _declaration(call, site)
            else:
                line, column = _end(call.node.func)
                start = line, column + len("(")
                yield start, start, f"{site}, " if call.node.args or call.node.keywords else site

    def _number(self, function: FunctionType, node: ast.FunctionDef) -> tuple[list[_Call], int]:
        """The calls in `node` that reach declarations, and the number of sites."""
        calls, count = [], 0
        for call, callee in _calls_in(node, function):
            if sites := 1 if _is_declaration(callee) else self._of(callee)[1]:
                calls.append(_Call(call, callee, count))
                count += sites
        return calls, count

    def _of(self, function: FunctionType) -> tuple[list[_Call], int]:
        """`_number` for a function as it stands in its own file."""
        if function not in self._numbered:
            self._numbered[function] = None
            file = function.__code__.co_filename
            if file not in self._trees:
                self._trees[file] = parse("".join(linecache.getlines(file)))
            functions = {
                x.name: x for x in self._trees[file].body if isinstance(x, ast.FunctionDef)
            }
            node = functions.get(function.__qualname__)
            self._numbered[function] = self._number(function, node) if node else ([], 0)
        if (numbered := self._numbered[function]) is None:
            raise CompileError(f"{function.__name__} calls itself, which Huawei's compiler refuses")
        return numbered

    def _site_of(self, kernel: FunctionType, location: Location) -> int:
        chain = [location]
        while chain[-1].caller is not None:
            chain.append(chain[-1].caller)
        function, site = kernel, 0
        for place in reversed(chain):
            column = len(place.text[: place.column - 1].encode())
            calls = {(x.node.lineno, x.node.col_offset): x for x in self._of(function)[0]}
            if (call := calls.get((place.line, column))) is None:
                raise CompileError(
                    "the copy cannot follow this call to the tiles that it declares",
                    fix="call a helper by its global name, and outside another tile's declaration",
                    location=place,
                )
            function, site = call.callee, site + call.site
        return site


def _is_declaration(function: Any) -> bool:
    is_languages = getattr(function, "__module__", None) == "pypto_ops.language.tiles"
    return is_languages and function.__name__ in _DECLARATIONS


def _calls_in(node: ast.AST, caller: FunctionType) -> Iterator[tuple[ast.Call, FunctionType]]:
    """Declarations and calls of helpers. A declaration's arguments are not searched."""
    if isinstance(node, ast.Call):
        callee = _global_value(node.func, caller)
        if _is_declaration(callee):
            yield node, callee
            return
        # Huawei's compiler inlines only a function that is called by a bare name.
        if isinstance(callee, FunctionType) and isinstance(node.func, ast.Name):
            if is_users(callee.__module__) or callee.__module__.startswith("pypto_ops.kernels."):
                yield node, callee
    for child in ast.iter_child_nodes(node):
        yield from _calls_in(child, caller)


def _global_value(node: ast.expr, function: FunctionType) -> Any:
    """What a name such as `pl.make_tile` stands for in the function, if it is a global."""
    if isinstance(node, ast.Attribute):
        return getattr(_global_value(node.value, function), node.attr, None)
    if isinstance(node, ast.Name) and node.id not in function.__code__.co_varnames:
        return function.__globals__.get(node.id)
    return None


def _first_statement(function: ast.FunctionDef, text: str, lines: list[bytes]) -> _Edit:
    """Inserts a statement at the start of a function, after its docstring."""
    first = function.body[0]
    indent = lines[first.lineno - 1][: first.col_offset].decode()
    separator = f"\n{indent}" if indent.isspace() else "; "
    if ast.get_docstring(function):
        return _end(first), _end(first), separator + text
    start = first.lineno, first.col_offset
    return start, start, text + separator


def _declaration(call: _Call, site: str) -> str:
    assigned = {"addr": f"SITE_ADDRS[{site}][0]"}
    if call.callee.__name__ == "make_tile_group":
        assigned = {"addrs": f"SITE_ADDRS[{site}]", "mutex_ids": f"SITE_IDS[{site}]"}
        assigned["depth"] = f"len(SITE_ADDRS[{site}])"
    node = call.node
    kept = [*node.args, *(keyword for keyword in node.keywords if keyword.arg not in assigned)]
    arguments = [*map(ast.unparse, kept), *(f"{key}={value}" for key, value in assigned.items())]
    return f"{ast.unparse(node.func)}({', '.join(arguments)})"


def _end(node: ast.expr | ast.stmt) -> tuple[int, int]:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return node.end_lineno, node.end_col_offset


def _apply(lines: list[bytes], edits: list[_Edit]) -> str:
    """Edits the text and not the tree, so that the copy keeps its comments."""
    for (first, start), (last, end), text in sorted(edits, reverse=True):
        lines[first - 1 : last] = [lines[first - 1][:start] + text.encode() + lines[last - 1][end:]]
    return b"".join(lines).decode()
