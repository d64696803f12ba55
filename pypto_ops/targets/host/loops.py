"""Writes a run of vector ops as one fused loop, so that values stay in registers between ops.

Whether the tiles' shapes and addresses allow it is checked when the run starts. If they do not,
the ops run one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from pypto_ops.ir import nodes as n
from pypto_ops.ir.ops.table import Role, is_tile, operands
from pypto_ops.targets.c_family import indent
from pypto_ops.targets.host.runs import ELEMENTS, InsertToL1, Run, identity, tiles_of

FUNCTION_NAMES = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_LONG_RUN = 6


@dataclass
class _Operand:
    tile: Any
    shape: str
    number: int
    reads: bool = False
    writes: bool = False
    sets_extent: bool = False
    value: str = ""  # the C++ expression for the tile at this point of the loop's body

    @property
    def element(self) -> str:
        return ELEMENTS[self.tile.type.dtype]


class LoopWriter:
    def __init__(self, run: Run, expression: Callable[[Any], str]):
        self._expression = expression
        self._operands: dict[tuple[Hashable, str], _Operand] = {}
        self._constants: list[str] = []
        self._stored: dict[str, str] = {}
        self._run = run
        self._insert_arguments = ""  # the arguments of `open_insert`
        self._before_loop: list[str] = []
        self._before_row: list[str] = []
        self._body: list[str] = []
        self._after_row: list[str] = []
        self._flushes: list[str] = []
        writers = {"store": self._store, "reduce": self._reduce, "compare": self._compare}
        for call in run.ops:
            if run.to_l1 and call in run.to_l1.ops:
                if call is run.to_l1.insert:
                    self._insert(run.to_l1)
                continue
            kind = "store" if call.definition.name == "store" else call.definition.family
            writers.get(kind, self._compute)(call)

    def _operand(self, tile: n.Expr, shape: str = "kWhole") -> _Operand:
        new = _Operand(tile, shape, len(self._operands))
        return self._operands.setdefault((identity(tile), shape), new)

    def _read(self, value: n.Expr, like: _Operand, shape: str = "kWhole") -> str:
        if not is_tile(value):
            number = len(self._constants)
            name, scalar = f"k{number}", f"splat(loop.constants[{number}])"
            self._constants.append(f"float({self._expression(value)})")
            self._before_loop.append(f"const Floats {name} = rounded<{like.element}>({scalar});")
            return f"repeated({name}, at)"
        operand = self._operand(value, shape)
        if not operand.value:
            number, element = operand.number, operand.element
            operand.reads, operand.value = True, f"x{number}"
            if shape == "kPerRow":
                loaded = f"load_repeated<{element}>(from{number}[row])"
                self._before_row.append(f"const Floats x{number} = {loaded};")
                operand.value = f"repeated(x{number}, at)"
            else:
                loaded = f"load_batch<{element}>(from{number}[row], at)"
                self._body.append(f"auto x{number} = {loaded};")
        return f"rounded<{operand.element}>({operand.value})" if operand.writes else operand.value

    def _write(self, out: _Operand, text: str) -> None:
        out.writes, out.value = True, f"v{len(self._body)}"
        # The value is not const, since GCC would then store it on the stack as well.
        self._body.append(f"auto {out.value} = {text};")

    def _compute(self, call: n.Op) -> None:
        family, name = call.definition.family, call.definition.name
        destination, *sources = (value for _, value in operands(call, Role.TILE | Role.SCALAR))
        out = self._operand(destination)
        out.sets_extent = True
        if name == "select":
            choices = ", ".join(self._read(x, out) for x in sources[1:3])
            self._write(out, f"choose({self._operand(sources[0], 'kBits').value}, {choices})")
            return
        if name == "mul" and isinstance(sources[1], n.Const) and sources[1].value == 1:
            self._write(out, self._read(sources[0], out))  # how kernels copy between tiles
            return
        shapes = ["kWhole"] * len(sources)
        if family == "expand":
            axis, _, name = name.split("_")
            shapes[1] = "kPerRow" if axis == "row" else "kPerColumn"
        text = ", ".join(
            self._read(x, out, shape) for x, shape in zip(sources, shapes, strict=True)
        )
        if family in ("unary", "binary", "expand"):
            text = f"apply_op<op::{FUNCTION_NAMES.get(name, name)}>({text})"
        self._write(out, text)

    def _compare(self, call: n.Op) -> None:
        mask, left, right = (value for _, value in operands(call, Role.TILE | Role.SCALAR))
        shape_source = self._operand(left)
        shape_source.sets_extent = True
        sides = f"{self._read(left, shape_source)}, {self._read(right, shape_source)}"
        self._write(self._operand(mask, "kBits"), f"test<op::{call.definition.name}>({sides})")

    def _reduce(self, call: n.Op) -> None:
        values = self._read(call.args["src"], self._operand(call.args["src"]))
        out = self._operand(call.args["out"], "kPerRow")
        out.writes = True
        function = FUNCTION_NAMES[call.definition.name.removeprefix("row_")]
        total, totals = (f"{name}{len(self._after_row)}" for name in ("total", "totals"))
        self._before_loop.append(f"RowResults<op::{function}, {out.element}> {totals};")
        self._before_row.append(f"RowReduction<op::{function}> {total};")
        self._body.append(f"{total}.take({values}, at);")
        self._after_row.append(f"{totals}.take({total}, row);")
        self._flushes.append(f"{totals}.flush(to{out.number}, row, rows);")

    def _store(self, call: n.Op) -> None:
        names = ("dst_tensor", "src_tile", "offsets", "order")
        args = ", ".join(self._expression(call.args[name]) for name in names)
        self._stored["stored"] = f"open_store(core, {args})"
        source = self._operand(call.args["src_tile"])
        self._body.append(f"prefetch_later_row<{source.element}>(stored, row, cols, at);")
        self._body.append(f"store_batch<{source.element}>(stored[row], at, {source.value});")

    def _insert(self, to_l1: InsertToL1) -> None:
        fractals, source = tiles_of(to_l1.move)[:2]
        shape = to_l1.reshape.args["shape"] if to_l1.reshape else ()
        parts = (
            to_l1.insert.args["dst_tile"],
            fractals,
            source,
            shape,
            to_l1.insert.args["offset"],
        )
        self._insert_arguments = ", ".join(map(self._expression, parts))
        self._stored["stored"] = "inserted"
        value = self._operand(source)
        store = f"store_batch<{value.element}>(stored[row], at, {value.value});"
        self._body.append(f"if (stored.data) {store}")

    def lines(self, one_by_one: Callable[[list[Any]], Iterator[str]]) -> Iterator[str]:
        tiles = list(self._operands.values())
        yield f"if (LoopOperand tiles[{len(tiles)}] = {{"
        for x in tiles:
            flags = f"{x.reads}, {x.writes}, {x.sets_extent}".lower()
            yield f"      {{{self._expression(x.tile)}, LoopOperand::{x.shape}, {flags}}},"
        yield f"    }}; open_loop(core, tiles, {len(tiles)}, PYPTO_OWN_FLAGS({len(tiles)}))) {{"
        if to_l1 := self._run.to_l1:
            yield f"  const Lines inserted = open_insert(core, {self._insert_arguments});"
        yield from indent(self._loop(tiles))
        if to_l1:
            yield from indent(["if (!inserted.data) {", *indent(one_by_one(to_l1.ops)), "}"])
        yield "} else {"
        yield from indent(one_by_one(self._run.ops))
        yield "}"

    def _loop(self, tiles: list[_Operand]) -> Iterator[str]:
        shape_source = next(x.number for x in tiles if x.sets_extent)
        width = tiles[shape_source].tile.type.shape[1]
        written = [x for x in tiles if x.writes and x.shape != "kBits"]
        lines = {f"from{x.number}": f"tiles[{x.number}].from" for x in tiles if x.reads}
        lines |= {f"to{x.number}": f"tiles[{x.number}].to" for x in written} | self._stored
        yield f"run_loop(tiles[{shape_source}].tile, {{{', '.join(lines.values())}}},"
        yield f"         {{{', '.join(self._constants)}}}, [](const Loop& loop) {{"
        # These are copied to locals, so that the compiler knows that no store changes them.
        yield "  const int64_t rows = loop.rows, cols = loop.cols;"
        yield from (f"  const Lines {name} = loop.lines[{i}];" for i, name in enumerate(lines))
        yield from indent([*self._before_loop, *self._rows(written, width)])
        yield "});"

    def _rows(self, written: list[_Operand], width: int) -> Iterator[str]:
        stores = [
            f"if (to{x.number}.data) store_batch<{x.element}>(to{x.number}[row], at, {x.value});"
            for x in written
            if x.shape == "kWhole"
        ]
        yield "for (int64_t row = 0; row < rows; ++row) {"
        yield from indent(self._before_row)
        # A reduction's order of sums fixes how many vectors a step takes, however long the run is.
        is_long = str(len(self._run.ops) >= _LONG_RUN and not self._after_row).lower()
        yield f"  for_each_segment<{width}, {is_long}>(cols, [&](auto at) PYPTO_LAMBDA {{"
        yield from indent(indent([*self._body, *stores]))
        yield "  });"
        yield from indent([*self._after_row, *self._flushes])
        yield "}"
