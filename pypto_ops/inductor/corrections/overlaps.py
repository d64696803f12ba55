"""Runs a graph eagerly if an input that it writes overlaps others otherwise than when traced.

AOTAutograd builds in which inputs overlap, and where, but no guard checks that on later calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage
from torch.fx import GraphModule, Node

from pypto_ops._torch import has_storage, unset_fake_temporarily
from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.memory import written_under
from pypto_ops.inductor.graph.nodes import tensors_of, value_of
from pypto_ops.runtime.tensors import span

Function = Callable[..., Any]


class Overlaps:
    """Made before the graph is compiled, from Dynamo's graph and its real inputs."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]):
        inputs = {
            i: node
            for i, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if isinstance(x := example_inputs[i], Tensor) and has_storage(x)
            if isinstance(value_of(node), Tensor)
        }
        targets = (x for node in module.graph.nodes for x in _may_write_to(node))
        storages = {x.untyped_storage() for node in targets for x in _stored(node)}
        self._tensors = list(inputs)
        self._written = {i for i, node in inputs.items() if _is_written(node, storages)}
        with unset_fake_temporarily():
            self._traced = self._find(example_inputs) if self._written else set()

    def guard(self, compiled: Function, original: Function) -> Function:
        if not self._written or len(self._tensors) == 1:
            return compiled

        def run(*args: Any) -> Any:
            return (compiled if self._find(args) == self._traced else original)(*args)

        return run

    def _find(self, args: Sequence[Any]) -> set[tuple[int, ...]]:
        """The places and offsets of each two inputs whose bytes meet, if one is written."""
        storages = [args[i].untyped_storage() for i in self._tensors]
        if len(set(storages)) == len(storages):
            return set()
        written = {args[i].untyped_storage() for i in self._written}
        starts = sorted(
            (id(storage), args[i].storage_offset() * args[i].itemsize, i)
            for i, storage in zip(self._tensors, storages, strict=True)
            if storage in written
        )
        found: set[tuple[int, ...]] = set()
        for place, (storage, start, i) in enumerate(starts):
            end = start + span(args[i])
            for other_storage, other_start, j in starts[place + 1 :]:
                if other_storage != storage or other_start >= end:
                    break
                if i in self._written or j in self._written:
                    found.add((i, start, j, other_start))
        return found


def _stored(node: Node) -> list[Tensor]:
    return list(filter(has_storage, tensors_of(node)))


def _is_written(node: Node, written: set[UntypedStorage]) -> bool:
    return any(
        x.untyped_storage() in written or (not x.is_inference() and x._version)
        for x in _stored(node)
    )


def _may_write_to(node: Node) -> list[Node]:
    """A tensor's version misses writes through `.data`, and those of some custom ops."""
    if node.op not in ("call_function", "call_method"):
        return []
    op: Any = getattr(node.target, "overloadpacket", node.target)
    if hasattr(op, "overloads") and not str(op).startswith("aten."):
        return [x for name in op.overloads() for x in written_under(getattr(op, name), node)]
    return node.all_input_nodes[:1] if calls.may_have_effects(node) else []
