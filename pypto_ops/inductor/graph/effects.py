"""Says whether two nodes of an ATen graph can trade places, by what they read and write."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.inductor.graph.memory import accesses, is_collective, owner_of, written_by
from pypto_ops.inductor.graph.nodes import value_of

GROUPS = "pypto_groups"  # in a node's meta: a group for each tensor that it writes


class Effect(NamedTuple):
    tensor: Node
    writes: bool
    group: object = None  # writes of one group are known not to overlap


def effects_of(node: Node) -> list[Effect]:
    written = written_by(node)
    groups = node.meta.get(GROUPS, [None] * len(written))
    reads = [x for x in node.all_input_nodes if x not in written]
    for source in node.all_input_nodes if is_collective(node) else []:
        call: Any = source.args[0] if source.target is operator.getitem else source
        reads += call.all_input_nodes if is_collective(call) else []
    return [*(Effect(x, False) for x in reads), *map(Effect, written, repeat(True), groups)]


def accessors(node: Node) -> Iterator[Node]:
    """The nodes that use its memory. A collective goes on reading until it is waited for."""
    for user, _ in accesses(owner_of(node)):
        yield user
        if is_collective(user):
            results = [user, *(x for x in user.users if x.target is operator.getitem)]
            yield from (x for result in results for x in result.users if is_collective(x))


def conflict(ours: Iterable[Effect], theirs: Iterable[Effect]) -> bool:
    """Whether their order matters."""
    return _conflict(_by_owner(ours), theirs)


def may_cross(effects: Iterable[Effect], start: Node, end: Node) -> bool:
    """Whether these effects can trade places with all the nodes between `start` and `end`."""
    ours = _by_owner(effects)
    between = {user for owner in ours for user in accessors(owner) if start < user < end}
    return not any(_conflict(ours, effects_of(user)) for user in between)


def _by_owner(effects: Iterable[Effect]) -> dict[Node, list[Effect]]:
    found: dict[Node, list[Effect]] = {}
    for effect in effects:
        found.setdefault(owner_of(effect.tensor), []).append(effect)
    return found


def _conflict(ours: dict[Node, list[Effect]], theirs: Iterable[Effect]) -> bool:
    return any(
        (x.writes or y.writes)
        and (x.group is None or x.group is not y.group)
        and not _are_apart(value_of(x.tensor), value_of(y.tensor))
        for y in theirs
        for x in ours.get(owner_of(y.tensor), ())
    )


def _are_apart(x: Any, y: Any) -> bool:
    """For views of one tensor: whether one ends before the other starts."""

    def end(t: torch.Tensor) -> Any:
        return t.storage_offset() + sum(
            (n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)
        )

    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and x.dtype == y.dtype):
        return False
    if any(statically_known_true(t.numel() == 0) for t in (x, y)):
        return False  # or it would be apart from itself
    return any(statically_known_true(end(a) < b.storage_offset()) for a, b in [(x, y), (y, x)])
