"""Makes kernels of the nodes that only move data, or has other kernels do their work.

A *move* is a `cat`, a copy, a cast, a write into a tensor, or a gather or scatter of rows. Each
first becomes jobs that copy. Then the job that computes a copy's source takes over its store.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pypto_ops.generate.spec import (
    DTYPE_NAMES,
    FLOAT_NAMES,
    FULL,
    INTEGER_NAMES,
    Input,
    Output,
    Spec,
)
from pypto_ops.inductor.fusion import lowering
from pypto_ops.inductor.fusion.concatenations import CAT, axis_of, is_uniform_cat, pieces_of
from pypto_ops.inductor.fusion.jobs import (
    DEVICES,
    Job,
    add_launch,
    allocate_like,
    as_launch_into,
    fits,
    jobs_of,
    replace_launch,
)
from pypto_ops.inductor.fusion.places import GATHERS, SCATTERS, Place, indexed_place
from pypto_ops.inductor.fusion.region import RESHAPES
from pypto_ops.inductor.graph.effects import Effect, accessors, conflict, effects_of, may_cross
from pypto_ops.inductor.graph.memory import is_broadcast, owner_of, same_place, viewed_by
from pypto_ops.inductor.graph.nodes import (
    PERMUTES,
    Inserter,
    Unfusable,
    argument,
    erase_dead,
    known_equal,
    permutation_of,
    value_of,
)
from pypto_ops.inductor.report import Explanation

aten = torch.ops.aten
_COPIES = (aten.clone.default, *lowering.CASTS)
_WRITES = (aten.copy_.default, *SCATTERS)
_KEEP_ORDER = (
    *(*RESHAPES, aten.alias.default, aten.detach.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default),
)
_FEW_ELEMENTS = 64  # so few can be transferred one by one


class _Part(NamedTuple):
    """A tensor, and the place that a move puts it in."""

    source: Node
    place: Place
    path: tuple[Node, ...] = ()  # the nodes from the source to the move, which will go


def write_to_destinations(graph: Graph, report: Explanation | None) -> None:
    """The graph's order must be the order in which it runs, since it comes to write in place."""
    graph.eliminate_dead_code()
    gathers = [node for node in graph.nodes if node.target in GATHERS]
    # From the end, so that a move of a move is seen as one.
    moves = [node for node in reversed(graph.nodes) if node.target in (CAT, *_COPIES, *_WRITES)]
    copies: list[Node] = []
    for node in gathers + moves:
        try:
            if not node._erased:
                _check_tensors(node)
                if node.target in GATHERS:
                    _gather(node)
                else:
                    copies += _move(node)
        except Unfusable as reason:
            if report is not None:
                report.skipped.append((node.name, str(reason)))
    graph.eliminate_dead_code()
    for copy in sorted(copies):
        with contextlib.suppress(Unfusable):
            _store_in_producer(copy)


def _check_tensors(node: Node) -> None:
    tensors = [x for x in map(value_of, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    tensors += [] if node.target in _WRITES else [value_of(node)]
    if len({x.device for x in tensors}) != 1 or tensors[0].device.type not in DEVICES:
        raise Unfusable("its tensors are not all on the device")
    if any(x.layout is not torch.strided or x.is_neg() or x.is_conj() for x in tensors):
        raise Unfusable("kernels take plain, dense tensors")
    if has_free_unbacked_symbols(tensors):
        raise Unfusable("its sizes depend on data")


def _copy_job(source: Place, place: Place, *names: str) -> Job:
    dtypes = [value_of(x.tensor).dtype for x in (source, place)]
    to_float = dtypes[0] in (*FLOAT_NAMES, torch.bool) and dtypes[1] in FLOAT_NAMES
    if not (to_float or set(dtypes) <= INTEGER_NAMES.keys() or set(dtypes) == {torch.bool}):
        raise Unfusable(f"no kernel copies {dtypes[0]} to {dtypes[1]}")
    is_few = statically_known_true(value_of(place.tensor).numel() <= _FEW_ELEMENTS)
    if not (source.dense_axes() & place.dense_axes() or (is_few and not source.indices)):
        raise Unfusable("its source and its destination are not dense along one axis")
    first, second = (DTYPE_NAMES[dtype] for dtype in dtypes)
    spec = Spec(None, (Input(first, 0),), (), (), (Output("x0", second, 0),))
    if not fits([job := Job(spec, (source,), (place,), names)]):
        raise Unfusable("it has more axes than a kernel")
    return job


def _gather(node: Node) -> None:
    insert = Inserter(node)
    rows, buffer = indexed_place(insert, node), allocate_like(insert, node)
    job = _copy_job(rows, Place(buffer), node.name)
    if not _read_in_its_user(node, rows):
        add_launch(buffer, [job])
        node.replace_all_uses_with(buffer)
    erase_dead(node)


def _read_in_its_user(gather: Node, rows: Place) -> bool:
    user, *others = gather.users
    if others or len(jobs := jobs_of(user)) != 1 or Place(gather) not in jobs[0].inputs:
        return False

    def reading_rows(job: Job) -> Job:
        inputs = tuple(rows if x.tensor is gather else x for x in job.inputs)
        return dataclasses.replace(job, inputs=inputs, nodes=(gather.name, *job.nodes))

    if not (
        known_equal(rows.shape, jobs[0].outputs[0].shape)
        and jobs[0].spec.inputs[jobs[0].inputs.index(Place(gather))].shape == FULL
        and fits([reading_rows(jobs[0])])
        and may_cross(rows.effects(writes=False), gather, user)
    ):
        return False
    user = as_launch_into(user)
    replace_launch(user, [reading_rows(*jobs_of(user))])
    return True


def _move(node: Node) -> list[Node]:
    """Returns the launches that replace it, each of which copies one part."""
    insert = Inserter(node.prev, origin=node.all_input_nodes[0])
    if node.target in _WRITES:
        result, place = node.all_input_nodes[0], _destination(insert, node)
        direct = [_Part(_written_value(node, place), place)]
    else:
        place = Place(result := allocate_like(insert, node), group=node)
        direct = _operands(insert, _Part(node, place))

    def copy_of(part: _Part) -> Job:
        reads = [Effect(part.source, False)]
        if conflict(reads, place.effects(writes=True)):
            raise Unfusable("its source overlaps its destination")
        if part.path and not may_cross(reads, min(part.path), node):
            raise Unfusable("its source is overwritten before it")
        names = (x.name for x in sorted({*part.path, node}) if not viewed_by(x))
        return _copy_job(Place(part.source), part.place, *names)

    try:
        jobs = [copy_of(x) for part in direct for x in _traced_back(insert, part)]
    except Unfusable:
        jobs = [copy_of(part) for part in direct]
    copies = [add_launch(node.prev, [job]) for job in jobs]
    node.replace_all_uses_with(result)
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        erase_dead(operand)
    return copies


def _destination(insert: Inserter, node: Node) -> Place:
    target = node.all_input_nodes[0]
    if is_broadcast(value_of(target)):
        raise Unfusable("it writes to a broadcast")
    if node.target is aten.index_put_.default and argument(node, 3, "accumulate"):
        raise Unfusable("kernels do not add into rows")
    place = indexed_place(insert, node) if node.target in SCATTERS else Place(target)
    return dataclasses.replace(place, group=node)


def _written_value(node: Node, place: Place) -> Node:
    value: Any = node.args[
        3 if node.target is aten.index_copy_.default else 1 + bool(place.indices)
    ]
    if not isinstance(value_of(value), torch.Tensor):
        raise Unfusable("its source is not a tensor")
    shapes = value_of(value).shape, place.shape
    if place.indices and value_of(value).dtype != value_of(place.tensor).dtype:
        raise Unfusable("eager refuses to convert its source")
    # With a value for each row, two equal indices have no defined result. With one for all they do.
    if not known_equal(*shapes) and (place.indices or len(shapes[0]) > len(shapes[1])):
        raise Unfusable("it broadcasts its source")
    return value


def _operands(insert: Inserter, part: _Part) -> list[_Part]:
    """The part's source is a `cat`, a copy or a view. These are that node's own sources."""
    node, place, path = part.source, part.place, (part.source, *part.path)
    if node.target is CAT:
        axis = axis_of(node)
        return [
            _Part(x.node, place.narrowed(insert, axis, x.start, x.end), path)
            for x in pieces_of(node)
        ]
    source = node.all_input_nodes[0]
    if node.target in PERMUTES:
        axes = permutation_of(node)
        place = place.permuted(insert, [axes.index(axis) for axis in range(len(axes))])
    return [_Part(source, place.reshaped(insert, value_of(source).shape), path)]


def _traced_back(insert: Inserter, part: _Part) -> Iterator[_Part]:
    """Through the nodes that only lead to the move, and that only rearrange elements."""
    node = part.source
    if node.target in lowering.CASTS:  # which the copy can do in its place
        is_exact = value_of(node).dtype == value_of(part.place.tensor).dtype
    else:
        is_exact = node.target is aten.clone.default or (
            node.target is CAT and is_uniform_cat(node)
        )
    if (is_exact or node.target in (*PERMUTES, *_KEEP_ORDER)) and len(node.users) == 1:
        if known_equal(value_of(node).shape, part.place.shape):
            with contextlib.suppress(Unfusable):
                _check_tensors(node)
                operands = _operands(insert, part)
                yield from [x for operand in operands for x in _traced_back(insert, operand)]
                return
    yield part


def _store_in_producer(copy: Node) -> None:
    """Gives the copy's destination to the job that computes its source, as one more output."""
    (move,) = jobs_of(copy)
    source, place = move.inputs[0].tensor, move.outputs[0]
    producer = _producer_of(source)
    if producer is None or not known_equal(value_of(source).shape, place.shape):
        return

    (job,) = jobs_of(producer)
    number = [y.tensor for y in job.outputs].index(source)
    stored, dtype = job.spec.outputs[number], move.spec.outputs[0].dtype
    # A narrower value is rounded only by being stored.
    if stored.dtype not in (dtype, "fp32") or not _may_store(job, stored.value, place):
        return
    is_only_use = all(x is copy or x is producer for x in accessors(source))

    def extended(job: Job) -> Job:
        kept = [i for i in range(len(job.outputs)) if i != number or not is_only_use]
        outputs = (*(job.spec.outputs[i] for i in kept), stored._replace(dtype=dtype))
        spec, places = (
            dataclasses.replace(job.spec, outputs=outputs),
            (job.outputs[i] for i in kept),
        )
        return Job(spec, job.inputs, (*places, place), (*job.nodes, *move.nodes))

    if not fits([extended(job)]):
        return
    if may_cross(job.effects, producer, copy):
        position = copy
    elif may_cross(place.effects(writes=True), producer, copy):
        _hoist([place.tensor, *place.indices], producer)
        position = None
    else:
        return
    producer = as_launch_into(producer)
    sources = copy.all_input_nodes
    replace_launch(producer, [extended(*jobs_of(producer))], position)
    copy.graph.erase_node(copy)
    for node in sources:
        erase_dead(node)


def _producer_of(source: Node) -> Node | None:
    """The launch of one job that fills this tensor, if nothing else writes to it."""
    writers = [x for x in accessors(source) if conflict([Effect(source, False)], effects_of(x))]
    if source.target is operator.getitem:
        writers += source.all_input_nodes
    elif source.target is not aten.empty_permuted.default:
        return None
    if len(writers) != 1 or len(jobs := jobs_of(writers[0])) != 1:
        return None
    return (
        writers[0] if any(y.tensor is source and not y.indices for y in jobs[0].outputs) else None
    )


def _may_store(job: Job, value: str, place: Place) -> bool:
    """A job may overwrite an input chunk by chunk. The store must then wait for the load."""
    needed = {value}
    for i, step in reversed(list(enumerate(job.spec.steps))):
        needed.update(step.operands if f"v{i}" in needed else ())

    def is_overwritten_safely(i: int, x: Place) -> bool:
        return (
            not (x.indices or place.indices)
            and f"x{i}" in needed
            and job.spec.inputs[i].shape == FULL
            and owner_of(x.tensor) is owner_of(place.tensor)
            and same_place(value_of(x.tensor), value_of(place.tensor))
        )

    others = tuple(x for i, x in enumerate(job.inputs) if not is_overwritten_safely(i, x))
    return not conflict(dataclasses.replace(job, inputs=others).effects, place.effects(writes=True))


def _hoist(nodes: list[Node], above: Node) -> None:
    """Moves up the views, sizes and allocations that these nodes need."""
    late, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) > above and node not in late:
            is_size = isinstance(value_of(node), torch.SymInt)
            if not (viewed_by(node) or is_size or node.target is aten.empty_permuted.default):
                raise Unfusable(f"{node} is not ready")
            late.add(node)
            waiting += node.all_input_nodes
    for node in sorted(late):
        above.prepend(node)
