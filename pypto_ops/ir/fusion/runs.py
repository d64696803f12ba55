"""Groups tile ops into *runs*, each of which becomes a vector function.

A run's ops need not be adjacent: loads and scalar code between them move ahead of the run, and
stores of its results move behind it. Within it, the ops that cover the same elements and can pass
their values in registers form one *loop*.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pypto_ops.ir import nodes as n
from pypto_ops.ir import scalars
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.enums import PipeType
from pypto_ops.ir.fusion.liveness import Liveness
from pypto_ops.ir.fusion.loops import Loop
from pypto_ops.ir.fusion.lowering import lower
from pypto_ops.ir.fusion.operations import Operation, operation_of
from pypto_ops.ir.fusion.shapes import Shapes, Tile
from pypto_ops.ir.ops.table import OPS


class _Run:
    def __init__(self, shapes: Shapes):
        self.loops: list[Loop] = []
        self.stores: list[n.Op] = []  # and inserts, which wait until the run has ended
        self._shapes = shapes

    @property
    def ops(self) -> list[n.Op]:
        return [x.op for loop in self.loops for x in loop.operations]

    @property
    def stored_tiles(self) -> list[Tile]:
        return [self._shapes.tiles[op]["src_tile"] for op in self.stores]

    def add(self, operation: Operation) -> bool:
        # An op that waits for a store may be what orders that store before something else.
        waits_for_store = self._mutex_ids([operation.op]) & self._mutex_ids(self.stores)
        if waits_for_store or any(map(operation.result.tile.may_overlap, self.stored_tiles)):
            return False
        if not (self.loops and self.loops[-1].accepts(operation)):
            if not Loop().accepts(operation):
                return False
            self.loops.append(Loop())
        self.loops[-1].add(operation)
        return True

    def lets_by(self, statement: n.Stmt) -> bool:
        """Whether a statement of another kind can move out of the run's way."""
        delayed = self.ops + self.stores
        if n.output_of(statement) in {value for op in delayed for value in n.inputs_of(op)}:
            return False
        if not isinstance(statement, n.Op):
            return isinstance(statement, n.Assign)
        name, tiles = statement.definition.name, self._shapes.tiles[statement]
        if name in ("store", "insert"):
            results = (x.tile for loop in self.loops for x in loop.results)
            is_of_result = any(map(tiles["src_tile"].may_overlap, results))
            self.stores += [statement] * is_of_result
            return is_of_result
        if name == "load":
            used = [tile for op in delayed for tile in self._shapes.tiles[op].values()]
            shares_id = self._mutex_ids([statement]) & self._mutex_ids(delayed)
            return not shares_id and not any(map(tiles["dst_tile"].may_overlap, used))
        if "view" in statement.args:
            return self._groups([statement], "view").isdisjoint(self._groups(delayed))
        if name == "set_validshape":  # a store reads its valid shapes when it runs
            return self._groups([statement]).isdisjoint(self._groups(self.stores))
        return name == "valid_size"

    def _groups(self, ops: list[n.Op], only: str | None = None) -> set[Any]:
        tiles = (x for op in ops for k, x in self._shapes.tiles[op].items() if only in (None, k))
        return {g for x in tiles for g in self._shapes.origins.of(x.expression, False)}

    def _mutex_ids(self, ops: list[n.Op]) -> set[int]:
        groups: list[Any] = [g for op in ops for x in op.locks for g in self._shapes.origins.of(x)]
        return {each for group in groups for ids in group.mutex_ids for each in ids}


class Fuser:
    def __init__(self, program: n.Program):
        self.has_fused = False
        self._shapes = Shapes(program)
        found = ((op, operation_of(op, self._shapes)) for op in self._shapes.tiles)
        operations: dict[n.Stmt, Operation] = {op: x for op, x in found if x}
        self._liveness = Liveness(program, self._shapes, operations)
        self._operations = {op: x for op, x in operations.items() if not self._needs_scratch(x)}

    def _needs_scratch(self, operation: Operation) -> bool:
        """Such a kernel may depend on what the op leaves there, so it keeps the op."""
        scratch = operation.scratch
        return scratch is not None and self._liveness.is_read_after(operation.op, scratch)

    def block(self, block: n.Block) -> n.Block:
        result: n.Block = []
        at = 0
        while at < len(block):
            length = self._run_length(block[at:])
            if sum(x in self._operations for x in block[at : at + length]) > 1:
                result += self._fuse(block[at : at + length])
                at += length
            else:
                result.append(self._with_inner_blocks_fused(block[at]))
                at += 1
        return result

    def _with_inner_blocks_fused(self, statement: n.Stmt) -> n.Stmt:
        if isinstance(statement, n.If):
            then, otherwise = map(self.block, n.blocks_of(statement))
            return replace(statement, then=then, otherwise=otherwise)
        if isinstance(statement, n.For | n.Loop | n.Scope):
            return replace(statement, body=self.block(statement.body))
        return statement

    def _longest_run(self, statements: n.Block) -> _Run:
        run = _Run(self._shapes)
        for statement in statements:
            operation = self._operations.get(statement)
            if not (run.add(operation) if operation else run.loops and run.lets_by(statement)):
                break
        return run

    def _run_length(self, statements: n.Block) -> int:
        """How many of these statements their first run spans, up to its last op."""
        run = self._longest_run(statements)
        for loop in run.loops:
            # A mask lives in a register, so a comparison whose tile is needed later stays as it is.
            for comparison in loop.comparisons:
                if self._is_needed(comparison.result.tile, loop, run):
                    del self._operations[comparison.op]
                    return self._run_length(statements)
        return statements.index(run.ops[-1]) + 1 if run.loops else 0

    def _is_needed(self, tile: Tile, loop: Loop, run: _Run) -> bool:
        is_stored = any(map(tile.may_overlap, run.stored_tiles))
        return is_stored or self._liveness.is_read_after(loop.operations[-1].op, tile)

    def _fuse(self, statements: n.Block) -> n.Block:
        self.has_fused = True
        run = self._longest_run(statements)
        starts: dict[n.Stmt, Loop] = {loop.operations[0].op: loop for loop in run.loops}
        ahead: n.Block = []
        sizes: dict[int, n.Expr] = {}
        for statement in statements:
            if statement in starts:
                # A valid shape may be set again before the vector function runs.
                ahead += self._read_shape(starts[statement].operations[0], sizes)
            elif statement not in self._operations and statement not in run.stores:
                ahead.append(statement)
        for loop in run.loops:
            loop.stored = [x for x in loop.results if self._is_needed(x.tile, loop, run)]
        return [*ahead, *lower(run.loops, sizes), *run.stores]

    def _read_shape(self, operation: Operation, sizes: dict[int, n.Expr]) -> n.Block:
        reads: n.Block = []
        for axis, number in enumerate(operation.shape):
            if (constant := self._shapes.constant(number)) is not None:
                sizes[number] = scalars.scalar(constant)
            elif number not in sizes:
                size = sizes[number] = n.Var(DataType.INT64, ("rows", "cols")[axis])
                args = {"tile": operation.shaped.expression, "axis": scalars.scalar(axis)}
                reads.append(n.Op(operation.op.location, OPS["valid_size"], args, PipeType.S, size))
        return reads
