"""Chooses the region around a matrix product, a pointwise node or a reduction.

The region grows through its users in the graph's order. The first user that cannot join is a
barrier: the kernel must run before it, so later nodes join only if their inputs precede it. Hence
no cycle can form, and no node outside the region has to move.
"""

from __future__ import annotations

import contextlib
import heapq
from dataclasses import dataclass

import torch
from torch.fx import Node

from pypto_ops.generate.spec import MAX_STEPS
from pypto_ops.inductor.fusion import factories, lowering, rows
from pypto_ops.inductor.fusion.region import (
    RESHAPES,
    VIEWS,
    Builder,
    Call,
    Frame,
    Region,
    full_shape,
    takes_per_row,
)
from pypto_ops.inductor.graph.nodes import (
    DEVICES,
    Unfusable,
    is_contiguous,
    is_one,
    known_equal,
    memory_order,
    value_of,
)


@dataclass(frozen=True)
class Match:
    region: Region
    call: Call
    place: Node  # the call is inserted after this node
    displaced: list[Node]  # users of the region that must then move after the call


class Matcher:
    """Grows a region from `seed`. `reasons` records why it stopped at each pointwise node."""

    def __init__(self, seed: Node, reasons: dict[Node, str]):
        self._region = Region(seed, {})
        self._builder = Builder(seed)
        self._reasons = reasons
        self._barrier: Node | None = None

    def match(self) -> Match:
        """Raises `Unfusable` if not even the seed can be claimed."""
        seed, members = self._region.seed, self._region.members
        if (device := value_of(seed).device).type not in DEVICES:
            raise Unfusable(f"no target runs on {device.type} tensors")
        if not self._region.has_product:
            self._check_seed(seed)
        self._builder.add(seed, None)
        members[seed] = None
        self._grow()
        while True:  # splits a chain that is too long for one kernel
            try:
                return self._finish()
            except Unfusable as reason:
                if (last := members.popitem()[0]) is seed:
                    raise
                self._reasons[last] = str(reason)

    def _check_seed(self, seed: Node) -> None:
        if memory_order(value_of(seed)) is None:
            raise Unfusable("its result has gaps in memory")
        if seed.target in rows.REDUCTIONS:
            rows.check_reduction(seed)
            if not is_contiguous(value_of(seed)):
                raise Unfusable("its result is not contiguous")
        self._check_unit_stride(seed)

    def _grow(self) -> None:
        seed, members = self._region.seed, self._region.members
        waiting, seen = sorted(seed.users), set(seed.users)
        while waiting:
            node = heapq.heappop(waiting)
            try:
                members[node] = self._admit(node)
            except Unfusable as reason:
                self._barrier = self._barrier or node
                if lowering.is_pointwise(node):
                    self._reasons[node] = str(reason)
                continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(waiting, user)

    def _admit(self, node: Node) -> Frame:
        region, members = self._region, self._region.members
        inside = [source for source in node.all_input_nodes if source in members]
        is_by_rows = any(map(region.is_per_row, inside)) or (
            node.target in rows.REDUCTIONS and not region.has_product
        )
        is_view = node.target in VIEWS and (is_by_rows or node.target not in rows.PER_ROW_VIEWS)
        if not (
            is_view
            or lowering.is_pointwise(node)
            or (is_by_rows and node.target in rows.REDUCTIONS)
        ):
            raise Unfusable("it is not pointwise")
        if len(members) > 2 * MAX_STEPS:
            raise Unfusable(f"a kernel has at most {MAX_STEPS} steps")
        for source in node.all_input_nodes:
            if source not in members and self._barrier and source >= self._barrier:
                if lowering.constant_of(source) is None:
                    raise Unfusable(f"{self._barrier} needs the kernel before {source} is ready")
        if _has_mutation(next(reversed(members)), node):
            raise Unfusable("a tensor is changed in place before it")

        result, seed = value_of(node), value_of(region.seed)
        frame = members[inside[0]]
        if is_by_rows:
            self._check_rows(node, inside, full_shape(region.seed, frame))
        elif node.target in RESHAPES:
            frame = None if known_equal(result.shape, full_shape(region.seed, None)) else node
        else:
            for shape in (value_of(source).shape for source in inside):
                added = (1,) * (result.dim() - len(shape)) if region.has_product else ()
                if not known_equal((*added, *shape), result.shape):
                    raise Unfusable("it broadcasts the kernel's result to a larger shape")
        if region.has_product or is_contiguous(seed):
            has_same_layout = is_contiguous(result) or (is_by_rows and is_view)
        else:
            has_same_layout = frame is None and memory_order(result) == memory_order(seed)
        if not has_same_layout:
            raise Unfusable("its result has another memory layout than the kernel's")
        if not region.has_product:
            self._check_unit_stride(node)
        self._check_operands(node)
        self._builder.add(node, frame)
        return frame

    def _check_rows(self, node: Node, inside: list[Node], full: torch.Size) -> None:
        if not is_contiguous(value_of(self._region.seed)):
            raise Unfusable("the kernel's result is not laid out by rows")
        if node.target in rows.REDUCTIONS:
            if self._region.is_per_row(inside[0]):
                raise Unfusable("it reduces across rows")
            rows.check_reduction(node)
        elif node.target in VIEWS:
            rows.check_view(node, full)
        else:
            outside = [x for x in _tensor_inputs(node) if x not in inside]
            rows.check_user(node, inside, outside, full)

    def _check_unit_stride(self, node: Node) -> None:
        """Loads need a stride of 1. Copying an operand pays only in a product's epilogue."""
        seed, members = self._region.seed, self._region.members
        result = value_of(node.args[0] if node.target in rows.REDUCTIONS else node)
        order = memory_order(value_of(seed)) or ()
        axes = order if len(order) == result.dim() else range(result.dim())
        long_axes = [axis - result.dim() for axis in axes if not is_one(result.size(axis))]
        for source in _tensor_inputs(node) if long_axes and node.target not in VIEWS else []:
            x, axis = value_of(source), long_axes[-1]
            if source in members or rows.is_uniform(x) or takes_per_row(seed, node, source):
                continue
            if x.dim() < -axis or is_one(x.size(axis)) or not is_one(x.stride(axis)):
                raise Unfusable(f"{source} would need a copy, as it is not dense along the rows")

    def _finish(self) -> Match:
        grown = self._region
        region = self._part_to_fuse(grown)
        call = region.to_call()
        with contextlib.suppress(Unfusable):
            wider = self._with_producers(region)
            region, call = wider, wider.to_call()
        sources = [x for node in grown.members for x in node.all_input_nodes]
        outside = (x for x in sources if x not in grown.members and lowering.constant_of(x) is None)
        place = max([grown.seed, *outside])
        displaced = [x for x in grown.members if x.target in VIEWS or x not in region.members]
        return Match(region, call, place, [x for x in displaced if x <= place])

    def _check_operands(self, node: Node) -> None:
        """A subclass may refuse more than kernels do."""

    def _part_to_fuse(self, region: Region) -> Region:
        """A subclass may leave the region's last nodes in the graph."""
        return region

    def _with_producers(self, region: Region) -> Region:
        """Adds the pointwise nodes of the same shape whose results only the region reads."""
        members = dict(region.members)
        waiting = [node for node in members if node is not region.seed or not region.has_product]
        while waiting:
            for source in _tensor_inputs(user := waiting.pop()):
                users_agree = all(
                    x in members and members[x] is members[user] and x.target not in VIEWS
                    for x in source.users
                )
                if (
                    source not in members
                    and users_agree
                    and not (region.has_product and region.seed in source.users)
                    and lowering.is_pointwise(source)
                    and _tensor_inputs(source)
                    and known_equal(value_of(source).shape, value_of(user).shape)
                    and not _has_mutation(source, region.seed)
                ):
                    with contextlib.suppress(Unfusable):
                        self._check_unit_stride(source)
                        self._check_operands(source)
                        Builder(region.seed).add(source, None)
                        members[source] = members[user]
                        waiting.append(source)
        return Region(region.seed, members)


def _tensor_inputs(node: Node) -> list[Node]:
    """Those whose values it reads from memory."""
    if node.target in factories.FACTORIES:
        return []
    tensors = (x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor))
    return [x for x in tensors if lowering.constant_of(x) is None]


def _has_mutation(start: Node, end: Node) -> bool:
    """Whether a tensor may change between two nodes, so that a read cannot move across."""
    node = start
    while node < end:
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            return True
        node = node.next
    return False
