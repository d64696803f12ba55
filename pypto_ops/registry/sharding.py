"""Says along which axes an op's work can be divided between ranks.

A rule takes the op's arguments, with a shape in place of each tensor, and labels the axes as
`einsum` does. The work can be cut along any label. An input without that label is replicated, and
an output without it is a partial sum. An axis labelled None is never cut.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Size

Labels = list[Hashable]


@dataclass(frozen=True)
class Sharding:
    inputs: list[Labels | None]  # for each tensor argument, and None for an absent one
    outputs: list[Labels | None]  # None for one that is the same on all ranks
    addends: tuple[int, ...] = ()  # inputs that are added to the result, partial or not
    evenly: Hashable = None  # a label that may only be cut into equal shares


def broadcast_labels(shape: Size | None, *others: Size | None) -> Labels | None:
    """Numbers the axes from the right, leaving out those that are broadcast."""
    if shape is None:
        return None
    shapes = [other for other in (shape, *others) if other is not None]
    return [
        axis if shape[axis] != 1 or all(len(x) < -axis or x[axis] == 1 for x in shapes) else None
        for axis in range(-len(shape), 0)
    ]


def axis_labels(rank: int) -> Labels:
    return list(range(-rank, 0))


def without(label: Hashable, labels: Labels | None) -> Labels | None:
    return labels and [None if x == label else x for x in labels]


def elementwise(*args: Any, outputs: int = 1) -> Sharding:
    shapes = [arg for arg in args if isinstance(arg, Size)]
    result: Labels | None = axis_labels(max(map(len, shapes)))
    return Sharding([broadcast_labels(shape, *shapes) for shape in shapes], [result] * outputs)


def along(axis: int, *args: Any, outputs: int = 1) -> Sharding:
    """As `elementwise`, but each rank needs the whole of one axis."""
    free = elementwise(*args, outputs=outputs)
    return Sharding(
        [without(axis, x) for x in free.inputs], [without(axis, x) for x in free.outputs]
    )


def rows(*args: Any) -> Sharding:
    return along(-1, *args)
