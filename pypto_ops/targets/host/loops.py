"""Runs of elementwise ops as one SIMD loop, so that values stay in registers between ops.

Whether the tiles' shapes and addresses allow it is checked when the run starts. If they do not,
the ops run one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from pypto_ops.ir import nodes as n
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import AtomicType, MemorySpace, RoundMode, TensorLayout
from pypto_ops.ir.ops.memory import inserts
from pypto_ops.ir.ops.table import Role, is_tile, operands
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.ir.tile_type import reserved_bytes
from pypto_ops.targets.c_family import indent

FUNCTION_NAMES = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_ELEMENTS = {DataType.FP32: "float", DataType.FP16: "Fp16", DataType.BF16: "Bf16"}
_MOST_TILES = 32  # kMostLoopOperands


@dataclass(eq=False)
class Run(n.Stmt):
    ops: list[n.Op]


def group_runs(block: n.Block, origins: Origins) -> Iterator[n.Stmt]:
    """The block, with runs of ops grouped. What a run does not depend on moves in front of it."""
    run: list[n.Op] = []

    def finish() -> Iterator[n.Stmt]:
        yield from run if len(run) < 2 else [Run(run[0].location, list(run))]
        run.clear()

    for statement in block:
        if isinstance(statement, n.Op) and _is_elementwise(statement):
            if run and not _continues(run, statement):
                yield from finish()
            run.append(statement)
            continue
        if isinstance(statement, n.Op) and _stores_result(statement, run):
            run.append(statement)
            yield from finish()
            continue
        if not _can_overtake(statement, run, origins):
            yield from finish()
        yield statement
    yield from finish()


def _tiles(call: n.Op) -> list[Any]:
    """The destination first."""
    return [value for _, value in operands(call, Role.TILE) if is_tile(value)]


def _is_elementwise(call: n.Op) -> bool:
    family, name = call.definition.family, call.definition.name
    if family not in ("unary", "binary", "fill", "cast", "expand") and name != "move":
        return False
    types = [tile.type for tile in _tiles(call)]
    if any(t.target_memory is not MemorySpace.Vec or t.dtype not in _ELEMENTS for t in types):
        return False
    if any(t.layout is not TensorLayout.ND for t in (types[:2] if family == "expand" else types)):
        return False
    if name == "move":
        # Without an offset, the source's valid shape has a say in the amount.
        at_origin = [getattr(x, "value", None) for x in call.args["offset"] or ()] == [0, 0]
        return at_origin and not inserts(*types)
    if name == "cast":
        to_nearest = call.args["mode"] in (RoundMode.CAST_NONE, RoundMode.CAST_RINT)
        return types[0].dtype is not types[1].dtype and (
            types[0].dtype is DataType.FP32 or to_nearest
        )
    return True


def _stores_result(call: n.Op, run: list[n.Op]) -> bool:
    if call.definition.name != "store" or call.args["atomic"] is not AtomicType.AtomicNone:
        return False
    results = {_identity(_tiles(op)[0]) for op in run}
    return (
        call.args["dst_tensor"].layout is TensorLayout.ND and _identity(_tiles(call)[0]) in results
    )


def _continues(run: list[n.Op], call: n.Op) -> bool:
    """Tiles of unlike shapes are unlikely to share a valid shape."""
    (rows, cols), (next_rows, next_cols) = (_tiles(op)[0].type.shape for op in (run[0], call))
    has_room = (
        len({_identity(tile) for op in (*run, call) for tile in _tiles(op)}) < _MOST_TILES // 2
    )
    return cols == next_cols and (rows == 1) == (next_rows == 1) and has_room


def _can_overtake(statement: n.Stmt, run: list[n.Op], origins: Origins) -> bool:
    if isinstance(statement, n.Assign):
        return not any(statement.target is value for op in run for value in n.inputs_of(op))
    if not isinstance(statement, n.Op) or statement.definition.name not in (
        "load",
        "set_validshape",
    ):
        return False
    theirs = _extents(_tiles(statement)[0], origins)
    ours = [extent for op in run for tile in _tiles(op) for extent in _extents(tile, origins)]
    return not any(a.start < b.stop and b.start < a.stop for a in theirs for b in ours)


def _extents(tile: n.Expr, origins: Origins) -> list[range]:
    groups = [group for group in origins.of(tile) if isinstance(group, n.TileGroup)]
    return [range(a, a + reserved_bytes(group.type)) for group in groups for a in group.addresses]


def _identity(tile: n.Expr) -> Hashable:
    if isinstance(tile, n.Slot) and isinstance(tile.index, n.Const):
        return tile.group, tile.index.value
    return tile


@dataclass
class _Operand:
    tile: Any
    shape: str
    number: int
    reads: bool = False
    writes: bool = False
    value: str = ""  # what it holds at this point of the loop's body

    @property
    def element(self) -> str:
        return _ELEMENTS[self.tile.type.dtype]


class LoopWriter:
    def __init__(self, run: Run, expression: Callable[[Any], str]):
        self._expression = expression
        self._operands: dict[tuple[Hashable, str], _Operand] = {}
        self._constants: list[str] = []
        self._per_row: list[str] = []
        self._body: list[str] = []
        self._store = run.ops[-1].args if run.ops[-1].definition.name == "store" else None
        for call in run.ops[:-1] if self._store else run.ops:
            self._add(call)

    def _operand(self, tile: n.Expr, shape: str = "kWhole") -> _Operand:
        new = _Operand(tile, shape, len(self._operands))
        return self._operands.setdefault((_identity(tile), shape), new)

    def _read(self, value: n.Expr, like: _Operand, shape: str = "kWhole") -> str:
        if not is_tile(value):
            name = f"k{len(self._constants)}"
            scalar = f"splat(float({self._expression(value)}))"
            self._constants.append(f"const Floats {name} = rounded<{like.element}>({scalar});")
            return f"repeated({name}, at)"
        operand = self._operand(value, shape)
        if not operand.value:
            number, element = operand.number, operand.element
            operand.reads, operand.value = True, f"x{number}"
            if shape == "kPerRow":
                first_lane = f"load_lanes<{element}>(from{number}[row], 1)[0]"
                self._per_row.append(f"const Floats x{number} = splat({first_lane});")
                operand.value = f"repeated(x{number}, at)"
            else:
                loaded = f"load_batch<{element}>(from{number}[row], at)"
                self._body.append(f"const auto x{number} = {loaded};")
        return f"rounded<{operand.element}>({operand.value})" if operand.writes else operand.value

    def _add(self, call: n.Op) -> None:
        family, name = call.definition.family, call.definition.name
        destination, *sources = (value for _, value in operands(call, Role.TILE | Role.SCALAR))
        out = self._operand(destination)
        shapes = ["kWhole"] * len(sources)
        if family == "expand":
            axis, _, name = name.split("_")
            shapes[1] = "kPerRow" if axis == "row" else "kPerColumn"
        text = ", ".join(
            self._read(x, out, shape) for x, shape in zip(sources, shapes, strict=True)
        )
        if family in ("unary", "binary", "expand"):
            text = f"apply_op<op::{FUNCTION_NAMES.get(name, name)}>({text})"
        out.writes, out.value = True, f"v{len(self._body)}"
        self._body.append(f"const auto {out.value} = {text};")

    def lines(self, one_by_one: Iterator[str]) -> Iterator[str]:
        tiles = list(self._operands.values())
        yield f"if (LoopOperand tiles[{len(tiles)}] = {{"
        for x in tiles:
            flags = f"{x.reads}, {x.writes}".lower()
            yield f"      {{{self._expression(x.tile)}, LoopOperand::{x.shape}, {flags}}},"
        yield f"    }}; open_loop(core, tiles, {len(tiles)})) {{"
        yield from indent(self._loop(tiles))
        yield "} else {"
        yield from indent(one_by_one)
        yield "}"

    def _loop(self, tiles: list[_Operand]) -> Iterator[str]:
        written = [x for x in tiles if x.writes]
        # Local copies, which the compiler can see that the stores leave alone.
        yield f"const int64_t rows = tiles[{written[0].number}].tile->valid_rows;"
        yield f"const int64_t cols = tiles[{written[0].number}].tile->valid_cols;"
        yield from (
            f"const auto from{x.number} = tiles[{x.number}].from;" for x in tiles if x.reads
        )
        yield from (f"const auto to{x.number} = tiles[{x.number}].to;" for x in written)
        yield from self._constants
        targets = [(f"to{x.number}", x) for x in written]
        if self._store:
            names = ("dst_tensor", "src_tile", "offsets", "order")
            args = ", ".join(self._expression(self._store[name]) for name in names)
            yield f"const auto stored = open_store(core, {args});"
            targets.append(("stored", self._operand(self._store["src_tile"])))
        stores = [f"store_batch<{x.element}>({to}[row], at, {x.value});" for to, x in targets]
        yield "for (int64_t row = 0; row < rows; ++row) {"
        yield from indent(self._per_row)
        yield "  for_each_stretch(cols, [&](auto at) PYPTO_LAMBDA {"
        yield from indent(indent([*self._body, *stores]))
        yield "  });"
        yield "}"
