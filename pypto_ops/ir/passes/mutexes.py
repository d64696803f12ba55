"""`auto_mutex`: decides which tiles' mutex ids each op holds."""

from __future__ import annotations

from collections.abc import Iterator

from pypto_ops.ir.enums import AccPhase, MemorySpace, STPhase
from pypto_ops.ir.nodes import Expr, Op, Program, TileGroup, walk
from pypto_ops.ir.ops.table import Role, is_tile, operands
from pypto_ops.ir.passes.origins import Origins


def insert_mutexes(program: Program) -> None:
    origins = Origins(program)

    def has_ids(tile: Expr) -> bool:
        return any(isinstance(g, TileGroup) and any(g.mutex_ids) for g in origins.of(tile))

    for call in walk(program.body):
        if isinstance(call, Op):
            call.locks = tuple(dict.fromkeys(filter(has_ids, _covered_tiles(call))))


def _covered_tiles(call: Op) -> Iterator[Expr]:
    phased = call.args.get("phase") not in (None, AccPhase.Unspecified, STPhase.Unspecified)
    for name, tile in operands(call, Role.READ | Role.WRITE):
        parameter = call.definition.signature.parameters[name]
        if not is_tile(tile) or parameter.kind is parameter.KEYWORD_ONLY:
            continue
        # The unit flag takes over from the accumulator's mutex.
        if not (phased and tile.type.target_memory is MemorySpace.Acc):
            yield tile
