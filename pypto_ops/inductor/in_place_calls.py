"""Calls users' mutating ops directly, where AOTAutograd has wrapped them to look functional."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from pypto_ops._torch import OpOverload
from pypto_ops.inductor.graph.nodes import Inserter, known_equal, value_of

aten = torch.ops.aten
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")


def unwrap_mutating_ops(graph: Graph) -> None:
    """Each op then writes to `aten.copy(x, x)`, which is a copy of x that has its strides."""
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", None) in _WRAPPERS and _can_unwrap(node):
            _unwrap(node)


def _can_unwrap(node: Node) -> bool:
    bases: Any = node.kwargs.get("_all_bases")
    if not isinstance(node.args[0], OpOverload) or bases == []:  # an `out=` op has no bases
        return False
    layouts = [(x.storage_offset(), *x.stride()) for x in _traced_bases(node)]
    return all(
        known_equal(layout[:1], [0]) or all(isinstance(x, int) for x in layout)
        for layout in layouts
    )


def _traced_bases(node: Node) -> Any:
    """The wrapper's last results lie as its bases did, whichever nodes have since replaced them."""
    count = len(node.kwargs.get("_all_bases", ()))  # type: ignore[arg-type]
    return value_of(node)[-count:] if count else ()


def _unwrap(node: Node) -> None:
    op: Any = node.args[0]
    schema, values = op._schema, value_of(node)
    kwargs: dict[str, Any] = dict(node.kwargs)
    names = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    count = max(len(schema.returns), 1)  # the wrapper returns the op's results, then the copies

    def copy(source: Any) -> Any:
        if isinstance(source, list):
            return [copy(x) for x in source]
        return source and Inserter(node.prev, source)(aten.copy.default, source, source)

    if "_all_bases" in kwargs:
        copies = copy(kwargs["_all_bases"])
        kwargs |= {name: _operand(node, f"_{name}", copies) for name in names}
    else:
        copies = [copy(kwargs[name]) for name in names]
        kwargs |= zip(names, copies, strict=True)

    given = [x for x in schema.arguments if x.name in kwargs]
    by_place = [
        x.name
        for x, declared in zip(given, schema.arguments, strict=False)
        if x.name == declared.name and not x.kwarg_only
    ]
    by_name = {x.name: kwargs[x.name] for x in given if x.name not in by_place}
    with node.graph.inserting_before(node):
        call = node.graph.call_function(op, tuple(kwargs[name] for name in by_place), by_name)
    call.meta = node.meta | {"val": values[0] if count == 1 else tuple(values[:count])}

    for item in list(node.users):
        index: Any = item.args[1]
        if index >= count:
            _replace(item, copies[index - count])
        elif count == 1:
            _replace(item, call)
        else:
            item.update_arg(0, call)
    node.graph.erase_node(node)


def _replace(item: Node, new: Any) -> None:
    if isinstance(new, list):
        for element in list(item.users):
            assert element.target is operator.getitem
            _replace(element, new[element.args[1]])  # type: ignore[index]
    else:
        item.replace_all_uses_with(new)
    item.graph.erase_node(item)


def _operand(node: Node, prefix: str, copies: list[Node]) -> Any:
    """The second wrapper describes each operand that is written as a view of one of its bases."""
    described: Any = node.kwargs
    if f"{prefix}_length" in described:
        length = described[f"{prefix}_length"]
        if length is None:
            return None
        return [_operand(node, f"{prefix}_{index}", copies) for index in range(length)]
    if (index := described[f"{prefix}_base_index"]) is None:
        return None

    view, base = copies[index], _traced_bases(node)[index]
    insert = Inserter(node.prev, view)
    # Offsets count from the start of the storage. Nothing guards where in it an input starts, so
    # the view is made relative to its base.
    skipped = int(base.storage_offset())

    def less(value: Any, amount: Any) -> Any:
        return value - amount if isinstance(value, int) else insert(operator.sub, value, amount)

    if f"{prefix}_slice_dim" in described:
        axis, *bounds = (described[f"{prefix}_slice_{part}"] for part in ("dim", "start", "end"))
        if skipped:
            bounds = [less(bound, skipped // base.stride(axis)) for bound in bounds]
        return insert(aten.slice.Tensor, view, axis, *bounds)
    if f"{prefix}_storage_offset" in described:
        offset = described[f"{prefix}_storage_offset"]
        sizes, strides = described[f"{prefix}_size"], described[f"{prefix}_stride"]
        return _strided(insert, view, sizes, strides, less(offset, skipped) if skipped else offset)
    return view


def _strided(insert: Inserter, base: Node, sizes: Any, strides: Any, offset: Any) -> Node:
    """`as_strided`, with an offset from the start of `base`. A `select` costs a plan less."""
    while value_of(base).dim() > len(sizes):
        length, step = value_of(base).size(0), value_of(base).stride(0)
        if not all(isinstance(x, int) for x in (length, step, offset)):
            break
        if not 0 <= offset < length * step:
            break
        base, offset = insert(aten.select.int, base, 0, offset // step), offset % step
    whole = value_of(base)
    if not known_equal([value_of(offset)], [0]):
        pair = insert(aten.as_strided.default, base, [2], [offset])
        base = insert(aten.select.int, pair, 0, 1)
    elif known_equal([*whole.shape, *whole.stride()], [value_of(x) for x in (*sizes, *strides)]):
        return base
    return insert(aten.as_strided.default, base, sizes, strides)
