"""Cuts a graph into *segments*, each of which runs as one plan.

A segment is a run of our ops. Any other op ends it, and is called as it would be in the whole
graph. Views and `empty` calls end nothing: each is put wherever its value is needed. So a segment
returns only whole new tensors, and a result that is a view is made by the graph's own view ops.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tag, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.types import py_sym_types

from pypto_ops._torch import _LazyGraphModule, has_storage
from pypto_ops.inductor.captures import changes_storage
from pypto_ops.inductor.graph.nodes import base_of, tensors_of, value_of
from pypto_ops.inductor.planned_graph import EMPTIES, PlannedGraph, record_of

aten = torch.ops.aten
# These never copy, and keep the dtype. What they give follows from sizes and strides alone.
_VIEWS = (
    *(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.alias, aten.detach),
    *(aten.t, aten.transpose, aten.permute, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.slice, aten.select, aten.diagonal, aten.unfold),
    *(aten.split, aten.split_with_sizes, aten.unbind),
)
_SIZES = (aten.sym_size, aten.sym_stride, aten.sym_numel)
_MAX_DEPTH = 32  # of deferred views of views, which each segment makes again by recursion


def as_plans(module: GraphModule, is_backward: bool = False) -> Callable[[list[Any]], Any]:
    """The graph as a function of a list of its inputs. It empties the list, so as to free them."""
    nodes = module.graph.nodes
    # After such an op, a view of a tensor would not be what it was before.
    keeps_order = any(changes_storage(x) or Tag.inplace_view in _tags(x) for x in nodes)
    cutter = _Cutter(module, is_backward)
    for node in nodes:
        if node.op != "placeholder":
            cutter.outside(node) if keeps_order else cutter.add(node)
    forward = GraphModule(module, cutter.graph).forward

    def run(args: list[Any]) -> Any:
        return forward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def is_free(node: Node) -> bool:
    """Whether the node computes no tensor's values."""
    if node.op in ("placeholder", "get_attr", "output") or node.target is operator.getitem:
        return True
    # Some ops that are declared as views, such as `reshape`, may copy.
    is_view = getattr(node.target, "is_view", False) and base_of(node) is not node
    return is_view or _is_one_of(node, (*_VIEWS, *EMPTIES)) or _is_size(node)


class _Segment:
    def __init__(self, device: torch.device):
        self.device = device
        self.graph = Graph()
        self.values: dict[Node, Node] = {}
        self.inputs: list[Node] = []
        self.made: dict[Node, None] = {}  # in order, the nodes whose values start here


class _Cutter:
    def __init__(self, module: GraphModule, is_backward: bool):
        self.graph = Graph()
        self._is_backward = is_backward
        self._deferred: dict[Node, int] = {}  # each with its depth
        self._segment: _Segment | None = None
        args = self.graph.placeholder("args")
        inputs = enumerate(module.graph.find_nodes(op="placeholder"))
        self._values = {x: self.graph.call_function(operator.getitem, (args, i)) for i, x in inputs}
        self.graph.call_method("clear", (args,))

    def add(self, node: Node) -> None:
        if self._can_defer(node):
            self._deferred[node] = self._depth(node)
        elif device := _device_of_our_op(node):
            if self._segment and self._segment.device != device:
                self._close()
            self._segment = self._segment or _Segment(device)
            self._make_inside(node)
            for result in node.users:
                if result.target is operator.getitem:
                    self._make_inside(result)
        elif node.target is operator.getitem and any(map(_device_of_our_op, node.all_input_nodes)):
            pass  # it went in with its op
        elif self._reads_segment(node) and _is_size(node):
            self._make_inside(node)
        else:
            if node.op == "output" or not is_free(node) or self._reads_segment(node):
                self._close()
            self.outside(node)

    def outside(self, node: Node) -> Node:
        if node not in self._values:
            self._values[node] = self.graph.node_copy(node, self.outside)
            self._values[node].meta = {}
        return self._values[node]

    def _can_defer(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._deferred
        if not _is_plain(node) or self._depth(node) > _MAX_DEPTH:
            return False
        if node.target is aten.as_strided.default:
            # It counts from the storage's start. A plan knows that only for a new tensor, and for
            # the views of one that it makes itself.
            base = node.all_input_nodes[0]
            while base in self._deferred and not _is_one_of(base, EMPTIES):
                base = base.all_input_nodes[0]
            source = base.args[0] if base.target is operator.getitem else base
            return _is_one_of(base, EMPTIES) or bool(record_of(source))
        return _is_one_of(node, (*_VIEWS, *EMPTIES)) and not node.kwargs.get("pin_memory")

    def _depth(self, node: Node) -> int:
        return 1 + max((self._deferred.get(x, 0) for x in node.all_input_nodes), default=0)

    def _reads_segment(self, node: Node) -> bool:
        made = self._segment.made if self._segment else {}
        return any(
            x in made or (x in self._deferred and self._reads_segment(x))
            for x in node.all_input_nodes
        )

    def _make_inside(self, node: Node) -> Node:
        segment = self._segment
        assert segment
        segment.values[node] = segment.graph.node_copy(node, self._inside)
        segment.values[node].meta = {}
        if node not in self._deferred or _is_one_of(node, EMPTIES):
            segment.made[node] = None
        return segment.values[node]

    def _inside(self, node: Node) -> Node:
        segment = self._segment
        assert segment
        if node in segment.values:
            return segment.values[node]
        is_allocated = _is_one_of(node, EMPTIES) and node in self._values
        if node in self._deferred and not is_allocated:
            return self._make_inside(node)
        segment.inputs.append(node)
        segment.values[node] = segment.graph.placeholder(node.name)
        return segment.values[node]

    def _close(self) -> None:
        if (segment := self._segment) is None:
            return
        self._segment = None

        def is_needed_later(node: Node) -> bool:
            users = (x for x in node.users if x not in segment.made)
            return any(x not in self._deferred or is_needed_later(x) for x in users)

        results = list(filter(is_needed_later, segment.made))
        segment.graph.output([segment.values[x] for x in results])
        tensors = [x for x in segment.inputs if isinstance(value_of(x), Tensor)]
        numbers = [x for x in segment.inputs if not isinstance(value_of(x), Tensor)]
        for node in reversed([*tensors, *numbers]):
            if (first := next(iter(segment.graph.nodes))) is not segment.values[node]:
                first.prepend(segment.values[node])
        held = ("get_attr",) if self._is_backward else ("get_attr", "placeholder")
        kept = {slot for slot, x in enumerate(tensors) if x.op in held}
        planned = PlannedGraph(_LazyGraphModule({}, segment.graph), segment.device, kept)

        # The list is a node of its own, so that the graph's variables are cleared before the call.
        box = self.graph.call_function(_listed, tuple(map(self.outside, tensors)))
        call = self.graph.call_function(planned.run, (box, *map(self.outside, numbers)))
        for i, node in enumerate(results):
            self._values[node] = self.graph.call_function(operator.getitem, (call, i))


def _listed(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


def _tags(node: Node) -> Any:
    return getattr(node.target, "tags", ())


def _is_one_of(node: Node, ops: tuple[Any, ...]) -> bool:
    return node.target in ops or getattr(node.target, "overloadpacket", None) in ops


def _is_size(node: Node) -> bool:
    """Whether it is a size, or arithmetic on numbers."""
    if node.op != "call_function" or not isinstance(value_of(node), (int, float, *py_sym_types)):
        return False
    return _is_one_of(node, _SIZES) or not any(map(tensors_of, node.all_input_nodes))


def _is_plain(node: Node) -> bool:
    """Whether the node's tensors are known, are dense, and share a device."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    is_known = all(value_of(x) is not None for x in node.all_input_nodes)
    return is_known and all(map(has_storage, tensors)) and len({x.device for x in tensors}) == 1


def _device_of_our_op(node: Node) -> torch.device | None:
    """None for an op with a CPU scalar too, which has to be copied on each call."""
    operands = [x for each in node.all_input_nodes for x in tensors_of(each)]
    is_ours = record_of(node) and operands and _is_plain(node) and not operands[0].is_meta
    return operands[0].device if is_ours else None
