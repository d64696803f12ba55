"""Makes the updates of a functional ATen graph touch only what they write.

An *update*, such as `index_put` or `slice_scatter`, returns a changed copy of its first operand,
the *source*. It may change the source itself in two cases:

- The source is an intermediate that nothing uses later.
- A later `copy_` overwrites the source, and nothing needs the old value until then.

Updates are visited last to first. An update through a view is wrapped in a scatter, which has then
already become such a `copy_`. In the graph that results, nodes run in order, and a node that
writes has no users: later readers take the tensor that it wrote.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops._torch import OpOverload, TracingContext, has_storage, tree_leaves
from pypto_ops.inductor.graph import memory
from pypto_ops.inductor.graph.memory import accesses, is_collective, owner_of, packet_of, written_by
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    argument,
    hint_of,
    is_contiguous,
    known_equal,
    memory_order,
    tensors_of,
    value_of,
)
from pypto_ops.inductor.in_place_calls import unwrap_mutating_ops

aten = torch.ops.aten
_IN_PLACE = {
    getattr(aten, name): getattr(aten, f"{name.removeprefix('_unsafe_')}_")
    for name in (
        *("index_put", "_unsafe_index_put", "index_copy", "index_add", "index_fill"),
        *("index_reduce", "scatter", "scatter_add", "scatter_reduce", "masked_scatter", "put"),
        *("copy", "fill", "zero"),
    )
}
_VIEW_OF_SCATTER = {
    aten.slice_scatter: aten.slice.Tensor,
    aten.select_scatter: aten.select.int,
    aten.diagonal_scatter: aten.diagonal.default,
    aten.as_strided_scatter: aten.as_strided.default,
}

Values = dict[Node, Any]


def write_in_place(graph: Graph) -> None:
    memory.refresh_views(graph)
    if any(packet_of(node) is not aten.copy_ and written_by(node) for node in graph.nodes):
        return  # such as `set_`, after which a node no longer stands for one piece of memory
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        node.replace_all_uses_with(node.args[0])
    unwrap_mutating_ops(graph)
    memory.refresh_views(graph)

    pinned = _read_at_fixed_offsets(graph)
    for node in reversed([x for x in graph.nodes if _is_update(x) and x not in pinned]):
        if not (_reuse_dead_source(node) or _write_ahead_of_copy(node)):
            _write_to_new_tensor(node)
    for node in reversed(graph.nodes):
        if not node.users and memory.viewed_by(node):
            graph.erase_node(node)
        elif _is_aten_write(node):
            node.meta["val"] = value_of(node.args[0])


def _operand(node: Node, index: int) -> Any:
    return node.args[index]


def _is_aten_write(node: Node) -> bool:
    return packet_of(node) in _IN_PLACE.values()


def _is_update(node: Node) -> bool:
    if not _is_known(node):
        return False
    if packet_of(node) in _VIEW_OF_SCATTER:
        if has_free_unbacked_symbols([value_of(x) for x in node.all_input_nodes]):
            return False
    elif not hasattr(_IN_PLACE.get(packet_of(node)), _overload_of(node)):
        return False
    source, result = value_of(node.args[0]), value_of(node)
    return has_storage(source) and known_equal(source.shape, result.shape)


def _is_known(node: Node) -> bool:
    return all(value_of(x) is not None for x in (node, *node.all_input_nodes))


def _overload_of(node: Node) -> str:
    return getattr(node.target, "__name__", "").rpartition(".")[2]


def _read_at_fixed_offsets(graph: Graph) -> set[Node]:
    """The updates that must keep their offset in storage, because `as_strided` counts on it."""
    pinned: set[Node] = set()
    for node in graph.nodes:
        place = {aten.as_strided: 3, aten.as_strided_scatter: 4}.get(packet_of(node))
        if place is None:
            continue
        history = [node]
        while memory.viewed_by(history[-1]) or _is_update(history[-1]):
            history.append(history[-1].args[0])
        tensors = [x for source in history[1:] for x in tensors_of(source)]
        is_plain = all(known_equal([x.storage_offset()], [0]) for x in tensors)
        if argument(node, place, "storage_offset") is not None and not is_plain:
            pinned.update(history)
    return pinned


def _reuse_dead_source(update: Node) -> bool:
    source = _operand(update, 0)
    owner = owner_of(source)
    if not (_is_intermediate(owner) and memory.covers_owner(source)):
        return False
    later = [(user, view) for user, view in accesses(owner) if user > update]
    if any(user.op == "output" or view in written_by(user) for user, view in later):
        return False
    if any(is_collective(user) for user, _ in accesses(owner)):
        return False
    is_returned = any(user.op == "output" for user, _ in accesses(update))
    if is_returned and not memory.same_layout(value_of(source), value_of(update)):
        return False
    if (values := _values_in_source(update)) is None or not _save_old_values(update, later):
        return False
    if is_returned and source is not owner:  # autograd would not let the caller write to a view
        update.update_arg(0, Inserter(update.prev, update)(aten.detach.default, source))
    _commit(update, values)
    return True


def _is_intermediate(owner: Node) -> bool:
    op = owner
    while op.target is operator.getitem:
        op = _operand(op, 0)
    # A higher-order op may return its operand, and a zero tensor has no memory.
    is_plain_op = isinstance(op.target, OpOverload) and _is_known(op) and not is_collective(op)
    return is_plain_op and packet_of(op) is not aten._efficientzerotensor


def _write_ahead_of_copy(update: Node) -> bool:
    source = _operand(update, 0)
    owner, ours = owner_of(source), accesses(update)
    theirs = accesses(owner)
    later = [(user, view) for user, view in theirs if user > update]
    writes = [user for user, view in later if view in written_by(user)]
    if (
        not writes
        or packet_of(writes[0]) is not aten.copy_
        or memory.is_broadcast(value_of(source))
    ):
        return False
    if any(is_collective(user) for user, _ in theirs + ours):
        return False
    if (values := _values_in_source(update)) is None:
        return False

    copy = writes[0]
    destination, copied = _operand(copy, 0), _operand(copy, 1)
    is_write_back = copied in values
    if is_write_back:
        if not memory.same_place(value_of(destination), values[copied]):
            return False
        if not memory.covers_owner(copied):
            return False
    elif owner_of(copied) is owner or not (
        memory.covers_owner(destination)
        or memory.same_place(value_of(destination), value_of(source))
    ):
        return False
    # After the copy, the result has to stay as it is for as long as it is read.
    for user, view in ours:
        if user > copy and (not is_write_back or view in written_by(user)):
            return False
        if user.op == "output" and not _is_returned_as_view_of_input(view, owner):
            return False
        if any(write <= user for write in writes if write is not copy):
            return False

    if not _save_old_values(update, [(user, view) for user, view in later if user < copy]):
        return False
    _commit(update, values)
    if is_write_back:
        copy.graph.erase_node(copy)
    return True


def _operands_in(update: Node, owner: Node) -> list[Node]:
    """The update's other operands that lie in the memory of `owner`."""
    operands = () if _changes_nothing(update) else tree_leaves((update.args[1:], update.kwargs))
    return [x for x in operands if isinstance(x, Node) and owner_of(x) is owner]


def _changes_nothing(update: Node) -> bool:
    if packet_of(update) is not aten.copy:
        return False
    source, value = _operand(update, 0), _operand(update, 1)
    return owner_of(source) is owner_of(value) and memory.same_place(
        *map(value_of, (source, value))
    )


def _is_returned_as_view_of_input(result: Node, owner: Node) -> bool:
    """Whether AOTAutograd drops this result, and gives the caller a view of an input instead."""
    output, context = result.graph.output_node(), TracingContext.try_get()
    if owner.op != "placeholder" or context is None or "desc" not in output.meta:
        return False
    metadata: Any = context.fw_metadata
    return all(
        type(role).__name__ == "PlainAOTOutput"
        and metadata.output_info[role.idx].output_type.name in ("alias_of_input", "is_input")
        for node, role in zip(output.args[0], output.meta["desc"], strict=True)  # type: ignore[arg-type]
        if node is result
    )


def _save_old_values(update: Node, reads: list[tuple[Node, Node]]) -> bool:
    """Gives each reader a copy of its operand from before the update, if that is less to copy."""
    reads = reads + [(update, x) for x in _operands_in(update, owner_of(_operand(update, 0)))]
    views = list(dict.fromkeys(view for _, view in reads))
    if not views:
        return True
    sizes = [value_of(x).numel() for x in (update, *views)]
    if has_free_unbacked_symbols(sizes) or sum(map(hint_of, sizes[1:])) >= hint_of(sizes[0]):
        return False
    late = sorted({x for view in views for x in memory.view_chain(view) if x > update})
    if any(x > update and x not in late for view in late for x in view.all_input_nodes):
        return False
    clones = {view: _fake_clone(value_of(view)) for view in views}
    if not all(user is update or _keeps_layout(user, clones) for user, _ in reads):
        return False

    for view in late:
        update.prepend(view)
    saved = {view: Inserter(update.prev, view)(aten.clone.default, view) for view in views}
    source = update.args[0]
    for user, view in reads:
        user.replace_input_with(view, saved[view])
    update.update_arg(0, source)
    return True


def _fake_clone(tensor: Any) -> Tensor:
    with tensor.fake_mode:
        return tensor.clone()


def _values_in_source(update: Node) -> Values | None:
    """The fake values of the update and its views once it is in place, or None if it cannot be.

    The source may have other strides than the update had, which no reader's result may show.
    """
    views = memory.with_views(update)
    values = {update: value_of(update.args[0])}
    moves = not memory.same_layout(values[update], value_of(update))
    for view in views[1:]:
        if has_free_unbacked_symbols(value_of(view)) or (moves and _depends_on_strides(view)):
            return None
        try:
            values[view] = memory.evaluate(view, values)
        except (RuntimeError, ValueError):  # such as `view`, on strides that do not allow it
            return None
    if moves and not all(_keeps_layout(user, values) for user, _ in accesses(update)):
        return None
    return values


def _depends_on_strides(view: Node) -> bool:
    """A `reshape` that was a view could now be a copy, and miss a later write."""
    return packet_of(view) in (aten.as_strided, aten.reshape, aten.contiguous, aten.to)


def _keeps_layout(reader: Node, values: Values) -> bool:
    """Whether the reader's results would have the same strides if its operands had `values`."""
    if reader.op == "output" or not tensors_of(reader) or _is_aten_write(reader):
        return True
    if not isinstance(reader.target, OpOverload) or has_free_unbacked_symbols(tensors_of(reader)):
        return False
    if packet_of(reader) is aten.as_strided_scatter or not _is_known(reader):
        return False
    results = [x for x in tree_leaves(memory.evaluate(reader, values)) if isinstance(x, Tensor)]
    return all(map(memory.same_layout, results, tensors_of(reader)))


def _commit(update: Node, values: Values) -> None:
    for view, value in values.items():
        view.meta["val"] = value
    if _changes_nothing(update):
        update.replace_all_uses_with(_operand(update, 0))
        update.graph.erase_node(update)
    else:
        _write(update, _operand(update, 0))


def _write(update: Node, tensor: Node) -> None:
    """Replaces the update by its in-place form on `tensor`."""
    destination, args, kwargs = tensor, update.args[1:], update.kwargs
    if view := _VIEW_OF_SCATTER.get(packet_of(update)):
        destination = Inserter(update.prev, update)(view, tensor, *args[1:], **kwargs)
        target, args, kwargs = aten.copy_.default, args[:1], {}
    else:
        target = getattr(_IN_PLACE[packet_of(update)], _overload_of(update))
    with update.graph.inserting_before(update):
        write = update.graph.call_function(target, (destination, *args), kwargs)
    write.meta = dict(update.meta)
    update.replace_all_uses_with(tensor)
    update.graph.erase_node(update)


def _write_to_new_tensor(update: Node) -> None:
    """A scatter or `copy` still becomes a `copy_`, so that its value can be written in place."""
    is_copy = packet_of(update) is aten.copy
    source = _operand(update, 0)
    old, result = value_of(source), value_of(update)
    if not (is_copy or packet_of(update) in _VIEW_OF_SCATTER) or memory.is_broadcast(result):
        return
    if any(has_free_unbacked_symbols(value_of(x)) for x in memory.with_views(update)):
        return
    insert = Inserter(update.prev, update)
    is_dense = memory_order(result) is not None
    if is_dense and memory.same_layout(old, result):
        options = {}
    elif is_contiguous(result):
        options = {"memory_format": torch.contiguous_format}
    else:
        options = None

    needs_old_value = not is_copy or _changes_nothing(update)
    if options is not None:
        op = aten.clone if needs_old_value else aten.empty_like
        tensor = insert(op.default, source, **options)
    elif memory.same_layout(old, result):
        sizes = _numbers(insert, aten.sym_size.int, source, old.shape)
        strides = _numbers(insert, aten.sym_stride.int, source, old.stride())
        tensor = insert(aten.new_empty_strided.default, source, sizes, strides)
        if needs_old_value:
            insert(aten.copy_.default, tensor, source)
    else:
        return

    views = memory.with_views(update)
    if _changes_nothing(update):
        update.replace_all_uses_with(tensor)
        update.graph.erase_node(update)
    else:
        _write(update, tensor)
    for view in views[1:]:
        view.meta["val"] = memory.evaluate(view, {})


def _numbers(insert: Inserter, getter: Any, source: Node, values: Any) -> list[Any]:
    return [x if isinstance(x, int) else insert(getter, source, i) for i, x in enumerate(values)]
