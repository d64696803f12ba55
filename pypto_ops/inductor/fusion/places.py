"""Where a job reads or writes: a view of a tensor, or the rows of one that index tensors choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_symbols

from pypto_ops.inductor.graph.effects import Effect, may_cross
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    argument,
    is_contiguous,
    is_one,
    known_equal,
    value_of,
)
from pypto_ops.inductor.graph.sizes import shape_argument, size_argument
from pypto_ops.registry.checks import INDEX_DTYPES

aten = torch.ops.aten
GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)
SCATTERS = (aten.index_copy_.default, aten.index_put_.default)


@dataclasses.dataclass(frozen=True)
class Place:
    """Its element at `p` is `tensor[i0[p], i1[p]..., p]`, for the `indices` i0, i1..."""

    tensor: Node
    indices: tuple[Node, ...] = ()  # each has the place's shape
    wraps: bool = False  # whether a negative index counts from the end
    group: object = None  # places of one group do not overlap

    @property
    def shape(self) -> torch.Size:
        return value_of(self.indices[0] if self.indices else self.tensor).shape

    def effects(self, writes: bool) -> list[Effect]:
        group = self.group if writes else None
        return [Effect(self.tensor, writes, group), *(Effect(x, False) for x in self.indices)]

    def dense_axes(self) -> set[int]:
        """Those along which it can be transferred in runs, counted from the last."""
        x, indices = value_of(self.tensor), [value_of(index) for index in self.indices]
        return {
            axis
            for axis in range(-len(self.shape), 0)
            if is_one(x.stride(axis)) and not is_one(x.size(axis))
            if all(known_equal([index.stride(axis)], [0]) for index in indices)
        }

    def unrepeated(self, insert: Inserter) -> Node:
        """The table without its broadcast axes, since a tensor that has any cannot be written."""
        node, x = self.tensor, value_of(self.tensor)
        for axis in range(len(self.indices), x.dim()) if self.indices else ():
            if known_equal([x.stride(axis)], [0]) and not is_one(x.size(axis)):
                node = insert(aten.slice.Tensor, node, axis, 0, 1)
        return node

    def _viewed(self, view: Callable[[Node, int], Node]) -> Place:
        """`view` is given a node, and the number of its leading axes that it must keep."""
        tensor = view(self.tensor, len(self.indices))
        return dataclasses.replace(
            self, tensor=tensor, indices=tuple(view(x, 0) for x in self.indices)
        )

    def narrowed(self, insert: Inserter, axis: int, start: Any, end: Any) -> Place:
        bounds = shape_argument(insert, [start, end])
        return self._viewed(lambda x, kept: insert(aten.slice.Tensor, x, kept + axis, *bounds))

    def permuted(self, insert: Inserter, axes: Sequence[int]) -> Place:
        return self._viewed(
            lambda x, kept: insert(
                aten.permute.default, x, [*range(kept), *(kept + a for a in axes)]
            )
        )

    def reshaped(self, insert: Inserter, shape: Sequence[Any]) -> Place:
        def view(node: Node, kept: int) -> Node:
            x = value_of(node)
            # Whether other strides have such a view could change with the sizes.
            if has_free_symbols([*x.shape, *x.stride()]) and not is_contiguous(x):
                raise Unfusable("its place may have no view of that shape")
            try:
                return insert(
                    aten.view.default, node, shape_argument(insert, [*x.shape[:kept], *shape])
                )
            except (RuntimeError, ValueError):
                raise Unfusable("its place has no view of that shape") from None

        return self if known_equal(shape, self.shape) else self._viewed(view)


def indexed_place(insert: Inserter, node: Node) -> Place:
    """What one of `GATHERS` reads, or one of `SCATTERS` writes."""
    table: Any = node.args[0]
    if node.target in (aten.index.Tensor, aten.index_put_.default):
        given = argument(node, 1, "indices")
        indices = {axis: x for axis, x in enumerate(given) if x is not None}
        return dataclasses.replace(_looked_up(insert, table, indices), wraps=True)
    if node.target is aten.embedding.default:
        return _looked_up(insert, table, {0: argument(node, 1, "indices")})
    index = argument(node, 2, "index")
    if value_of(index).dim() != 1 or not value_of(table).dim():
        raise Unfusable("its index or its tensor has no axes")
    axis = argument(node, 1, "dim") % value_of(table).dim()
    if node.target in SCATTERS and value_of(index).dtype is not torch.int64:
        raise Unfusable("eager takes only an int64 index here")
    if index.target is count_from and _is_range_still_known(index, node, axis):
        return _windows(insert, table, axis, *index.args)
    return _looked_up(insert, table, {axis: index})


def _looked_up(insert: Inserter, table: Node, indices: dict[int, Node]) -> Place:
    x, axes = value_of(table), list(indices)
    for index in map(value_of, indices.values()):
        if index.dtype not in INDEX_DTYPES or index.device != x.device:
            raise Unfusable("its indices are not int32 or int64 tensors on the same device")
    others = [axis for axis in range(x.dim()) if axis not in axes]
    # As in NumPy, the indices' axes replace those that they index, unless those are apart.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    chosen = torch.broadcast_shapes(*(value_of(index).shape for index in indices.values()))
    rest = [x.size(axis) for axis in others]
    shape = shape_argument(insert, [*rest[:at], *chosen, *rest[at:]])

    def spread(node: Node, axis: int, count: int, kept: int = 0) -> Node:
        for _ in range(count):
            node = insert(aten.unsqueeze.default, node, axis)
        return insert(aten.expand.default, node, [*[-1] * kept, *shape])

    table = insert(aten.permute.default, table, axes + others)
    return Place(
        spread(table, len(axes) + at, len(chosen), len(axes)),
        tuple(spread(index, -1, len(rest) - at) for index in indices.values()),
    )


# A static cache is written at `arange(n) + length`. That is one lookup, and needs no index tensor.


def count_from(start: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=start.device) + start


def mark_ranges(graph: Graph) -> None:
    """Keeps such an index out of other kernels. Call it on a functional graph."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        steps, start = sorted(
            node.args[:2], key=lambda x: getattr(x, "target", None) is not aten.arange.default
        )
        if (
            getattr(steps, "target", None) is aten.arange.default
            and isinstance(value_of(start), Tensor)
            and (value_of(start).dim(), value_of(start).device) == (0, value_of(node).device)
            and value_of(start).dtype is value_of(steps).dtype is torch.int64
            and not node.kwargs
            and all(x.target is aten.index_copy.default and x.args[2] is node for x in node.users)
        ):
            insert = Inserter(node)
            count = size_argument(insert, value_of(node).size(0))
            node.replace_all_uses_with(insert(count_from, start, count))


def _is_range_still_known(index: Node, user: Node, axis: int) -> bool:
    count, size = value_of(index).size(0), value_of(user.args[0]).size(axis)
    is_inside = guard_or_false(count > 0) and guard_or_false(count <= size)
    return is_inside and may_cross([Effect(index.all_input_nodes[0], False)], index, user)


def _windows(insert: Inserter, table: Node, axis: int, start: Any, count: Any) -> Place:
    """The table of all the runs of `count` rows, of which `start` chooses one."""
    x, rank = value_of(table), value_of(table).dim()
    sizes = [*x.shape, value_of(count)]
    sizes[axis] += 1 - sizes[-1]
    # Tracing `unfold` would fix its count, and each new length would compile the graph again.
    windows = insert(aten.alias.default, table)
    windows.target, windows.args = aten.unfold.default, (table, axis, count, 1)
    with x.fake_mode:
        windows.meta["val"] = x.as_strided(sizes, [*x.stride(), x.stride(axis)])
    order = [axis, *range(axis), rank, *range(axis + 1, rank)]
    windows = insert(aten.permute.default, windows, order)
    shape = shape_argument(insert, value_of(windows).shape[1:])
    return Place(windows, (insert(aten.expand.default, start, shape),))
