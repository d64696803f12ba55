"""Merges calls of `torch.ops.pypto.fused` whose products share an operand.

If one product's epilogue reads the other's results, as in a gated MLP, the two become one call with
two products. Products that do not depend on each other, such as q, k and v, or the gradients of
their weights, become a call of `_fused_siblings`.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from pypto_ops.generate import combine
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.spec import MAX_STEPS, MAX_TENSORS, SCALAR, Spec
from pypto_ops.generate.writer import write_module
from pypto_ops.inductor.fusion.region import RESHAPES
from pypto_ops.inductor.graph.nodes import Inserter, erase_unused, is_one, known_equal, value_of
from pypto_ops.inductor.graph.plans import launches_of
from pypto_ops.inductor.report import Explanation, FusedKernel
from pypto_ops.ops.generated.fused_siblings import can_share_kernel, source_of
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import GemmProblem
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_for

aten = torch.ops.aten
_KEEP_ORDER = (*RESHAPES, aten.alias.default, aten.detach.default, aten.unsqueeze.default)
_LEFT, _RIGHT = 0, 1
# An unrolled loop has many products with one weight, and trying all pairs would take minutes.
_MOST_MISSES = 8


class _Product(NamedTuple):
    """A call of `fused` that has one product."""

    node: Node
    tensors: list[Node]
    sizes: list[Any]
    spec: Spec

    @property
    def layout(self) -> tuple[bool, ...]:
        """Whether each operand is transposed. One kernel has one layout."""
        operands = map(value_of, self.tensors[:2])
        return tuple(not (is_one(x.stride(-1)) or is_one(x.size(-1))) for x in operands)


def share_inputs(graph: Graph, report: Explanation | None) -> None:
    for products in _sharing(graph, _LEFT):
        _merge_pairs(products, report)
    for side in (_LEFT, _RIGHT):
        for products in _sharing(graph, side):
            _merge_siblings(products, report)


def _sharing(graph: Graph, side: int) -> list[list[Node]]:
    """The calls that have one product, grouped by that operand."""
    groups = defaultdict(list)
    for node in sorted(graph.find_nodes(op="call_function", target=OPS["fused"].overload)):
        if (product := _read(node)).spec.product and product.spec.products == 1:
            groups[_identity(product.tensors[side]), product.layout].append(node)
    return [nodes for nodes in groups.values() if len(nodes) > 1]


def _read(node: Node) -> _Product:
    arguments: Any = node.args
    return _Product(node, list(arguments[0]), list(arguments[1]), Spec.from_text(arguments[2]))


def _identity(node: Node) -> Hashable:
    """Equal for equal views of one node."""
    if not getattr(node.target, "is_view", False) and node.target not in RESHAPES:
        return node
    return _identity(node.all_input_nodes[0]), node.target, str((node.args[1:], node.kwargs))


# A product whose epilogue reads another


def _merge_pairs(nodes: list[Node], report: Explanation | None) -> None:
    waiting: list[Node] = []
    for second in nodes:
        first = next((x for x in waiting if _merge_pair(_read(x), _read(second), report)), None)
        waiting = [x for x in waiting if x is not first] if first else [*waiting, second]


def _merge_pair(first: _Product, second: _Product, report: Explanation | None) -> bool:
    """Returns whether it has merged them."""
    if not known_equal(*(value_of(x.tensors[1]).shape for x in (first, second))):
        return False
    a, b = map(value_of, first.tensors[:2])
    size = math.prod(a.shape[:-1]) * b.size(-1)
    sources = dict(enumerate(_result_behind(x, first.node, size) for x in second.tensors[2:]))
    feeds = {at: result for at, result in sources.items() if result is not None}
    if not feeds or any(second.spec.inputs[at].shape == SCALAR for at in feeds):
        return False
    inputs = [x for at, x in enumerate(second.tensors[2:]) if at not in feeds]
    stored = sorted({_index(x) for x in first.node.users if _is_read_elsewhere(x, second.node)})
    spec = combine.pair(first.spec, second.spec, {at: _index(x) for at, x in feeds.items()}, stored)
    fits = len(spec.steps) <= MAX_STEPS and len(spec.tensors) <= MAX_TENSORS
    if not (fits and kind_of(spec).chunk and _pair_gains(first, second, spec)):
        return False
    needed = [second.tensors[1], *inputs, *(x for x in second.sizes if isinstance(x, Node))]
    if not _hoist(needed, [first.node], second.node):
        return False

    tensors = [*first.tensors[:2], second.tensors[1], *first.tensors[2:], *inputs]
    # The frames' sizes come before any run-time constants.
    split, split1 = sum(first.spec.ranks), sum(second.spec.ranks)
    sizes = first.sizes[:split] + second.sizes[:split1]
    sizes += first.sizes[split:] + second.sizes[split1:]
    arguments = tensors, sizes, spec.to_text()
    call = Inserter(first.node.prev, origin=first.node)(OPS["fused"].overload, *arguments)
    results = [(first.node, i) for i in stored]
    results += [(second.node, i) for i in range(len(second.spec.outputs))]
    _replace([first.node, second.node], call, results)
    if report is not None:
        _report(report, [first.node, second.node], call, write_module(kind_of(spec)))
    return True


def _result_behind(node: Node, call: Node, size: Any) -> Node | None:
    """The result of `call` whose elements `node` has, all of them and in their order."""
    while node.target in _KEEP_ORDER:
        node = node.all_input_nodes[0]
    is_result = node.target is operator.getitem and node.args[0] is call
    return node if is_result and known_equal([value_of(node).numel()], [size]) else None


def _is_read_elsewhere(node: Node, reader: Node) -> bool:
    return any(
        _is_read_elsewhere(user, reader) if user.target in _KEEP_ORDER else user is not reader
        for user in node.users
    )


def _pair_gains(first: _Product, second: _Product, spec: Spec) -> bool:
    """With symbolic sizes it is taken to, since a pair spares a launch and a load of `a`."""
    a, b = map(value_of, first.tensors[:2])
    if not all(type(size) is int and size for size in (*a.shape, *b.shape)):
        return True
    (m, k), n = a.shape[-2:], b.size(-1)
    trans_a, trans_b = first.layout
    merged = GemmProblem(a.shape[:-2].numel(), m, n, k, a.dtype, spec.vector_ops, trans_a, trans_b)
    apart = [merged._replace(vector_ops=x.spec.vector_ops) for x in (first, second)]
    policy = policy_for(target_for(a.device.type))
    return policy.gains_by_merging(merged._replace(products=2), apart)


# Products that do not depend on each other


def _merge_siblings(nodes: list[Node], report: Explanation | None) -> None:
    """Whether one launch is quicker is left to the op's plan, which knows the sizes."""
    while nodes:
        first, *rest = sorted(nodes)
        group, nodes = [first], []
        for node in rest:
            if (
                len(nodes) < _MOST_MISSES
                and can_share_kernel([_read(x).spec for x in (*group, node)])
                and _hoist(node.all_input_nodes, group, node)
            ):
                group[-1].append(node)
                group.append(node)
            else:
                nodes.append(node)
        if len(group) == 1:
            continue
        members = [_read(node) for node in group]
        text = "\n".join(x.spec.to_text() for x in members)
        call = Inserter(first.prev, origin=first)(
            OPS["_fused_siblings"].overload,
            [tensor for x in members for tensor in x.tensors],
            [size for x in members for size in x.sizes],
            text,
        )
        _replace(group, call, [(x.node, i) for x in members for i in range(len(x.spec.outputs))])
        if report is not None:
            _report(report, group, call, source_of(text))


# For both


def _hoist(needed: Sequence[Node], group: Sequence[Node], later: Node) -> bool:
    """Moves the `needed` inputs of `later` in front of the group, if that changes no result."""
    moving, wanted, node = [], set(needed), later.prev
    while node >= group[0]:
        # Random nodes and collectives keep their order, and nothing crosses a write or a check.
        is_collective = "c10d" in getattr(node.target, "namespace", "")
        if node in wanted and (node in group or node.is_impure() or is_collective):
            return False
        if node.op == "call_function" and node.is_impure(impure_random=False):
            return False
        if node in wanted:
            moving.append(node)
            wanted.update(node.all_input_nodes)
        if node is group[0]:
            break
        node = node.prev
    for node in reversed(moving):
        group[0].prepend(node)
    return True


def _index(result: Node) -> Any:
    return result.args[1]


def _replace(old: Sequence[Node], call: Node, results: Sequence[tuple[Node, int]]) -> None:
    """`results` has the old call and index of each of the new call's results."""
    insert = Inserter(call)
    new = {result: insert(operator.getitem, call, at) for at, result in enumerate(results)}
    for node in reversed(old):
        for result in list(node.users):
            if (node, _index(result)) in new:
                result.replace_all_uses_with(new[node, _index(result)])
            _erase_with_users(result)
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        erase_unused(x for x in sources if x.target in _KEEP_ORDER)


def _erase_with_users(node: Node) -> None:
    """Only unused views are left among them."""
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)


def _report(report: Explanation, old: Sequence[Node], call: Node, source: str) -> None:
    """Puts the kernels that the call launches in the place of the old calls'."""
    entries = [node.meta["kernel"] for node in old]
    launches = launches_of(call)
    if len(launches) > 1 and call.target is not OPS["fused"].overload:
        return  # the plan keeps them apart
    names = [name for entry in entries for name in entry.nodes]
    merged = FusedKernel(names, source, launches[0].args[-1] if launches else None)
    call.meta["kernel"] = merged
    kept = (x for x in report.kernels if not any(x is entry for entry in entries[1:]))
    report.kernels[:] = [merged if x is entries[0] else x for x in kept]
