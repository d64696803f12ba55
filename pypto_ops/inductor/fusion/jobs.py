"""Reads and writes a graph's pointwise launches as lists of jobs, and batches them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops.generate.kinds import kind_of, placed
from pypto_ops.generate.kinds.pointwise import Pointwise
from pypto_ops.generate.spec import Spec
from pypto_ops.generate.writer import write_module
from pypto_ops.inductor.fusion.places import Place
from pypto_ops.inductor.graph.effects import GROUPS, Effect, conflict, may_cross
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    erase_dead,
    is_contiguous,
    is_one,
    known_equal,
    memory_order,
    value_of,
)
from pypto_ops.inductor.graph.plans import tiling_of
from pypto_ops.inductor.graph.sizes import shape_argument
from pypto_ops.inductor.report import Explanation, FusedKernel
from pypto_ops.kernels.tiling.strided import BATCH_AXES

aten, pypto = torch.ops.aten, torch.ops.pypto
DEVICES = ("cpu", "npu")  # a GPU cannot stop at an index that is out of range
_OPEN_LAUNCHES = 4  # how far back a job looks for a launch to join
_parse = functools.cache(Spec.from_text)


@dataclasses.dataclass(frozen=True)
class Job:
    spec: Spec
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]
    nodes: tuple[str, ...]  # the names of those that it replaces

    @property
    def effects(self) -> list[Effect]:
        reads = (effect for x in self.inputs for effect in x.effects(writes=False))
        return [*reads, *(effect for y in self.outputs for effect in y.effects(writes=True))]

    @property
    def lookups(self) -> list[tuple[int, Place, Node]]:
        places = enumerate((*self.inputs, *self.outputs))
        return [(number, place, index) for number, place in places for index in place.indices]


def kind_for(jobs: Sequence[Job]) -> placed.Placed:
    return placed.Placed([placed.Job(x.spec, tuple(n for n, *_ in x.lookups)) for x in jobs])


def fits(jobs: Sequence[Job]) -> bool:
    for job in jobs:
        long_axes = sum(not is_one(size) for size in job.outputs[0].shape)
        if long_axes > BATCH_AXES + (1 if job.lookups else 2):
            return False
    return kind_for(jobs).chunk is not None


def jobs_of(node: Node) -> list[Job]:
    """Empty unless the node is a pointwise launch. A `fused` call's outputs are its results."""
    if node.target is pypto.fused.default:
        return _jobs_of_call(node)
    if node.target is not pypto._fused_into.default:
        return []
    # The jobs were noted when the node was made, but its tensors may have been replaced since.
    args: Any = node.args
    inputs, outputs, indices = map(iter, args[:3])

    def renewed(places: tuple[Place, ...], tensors: Any) -> tuple[Place, ...]:
        return tuple(
            dataclasses.replace(
                x, tensor=next(tensors), indices=tuple(next(indices) for _ in x.indices)
            )
            for x in places
        )

    return [
        Job(x.spec, renewed(x.inputs, inputs), renewed(x.outputs, outputs), x.nodes)
        for x in node.meta["jobs"]
    ]


def _jobs_of_call(node: Node) -> list[Job]:
    args: Any = node.args
    spec, results = _parse(args[2]), value_of(node)
    items = {item.args[1]: item for item in node.users}
    if (
        args[1]
        or len(items) != len(results)
        or results[0].device.type not in DEVICES
        or has_free_unbacked_symbols(results)
        or type(kind_of(spec)) is not Pointwise
    ):
        return []
    outputs = tuple(Place(items[i]) for i in range(len(results)))
    names = tuple(node.meta["kernel"].nodes) if "kernel" in node.meta else ()
    job = Job(dataclasses.replace(spec, order=()), tuple(map(Place, args[0])), outputs, names)
    return [job] if fits([job]) else []


def allocate_like(insert: Inserter, node: Node) -> Node:
    x = value_of(node)
    if (order := memory_order(x)) is None:
        raise Unfusable("its result has gaps in memory")
    shape = shape_argument(insert, x.shape)
    new = insert(aten.empty_permuted.default, shape, list(order), dtype=x.dtype, device=x.device)
    new.meta["val"] = x  # so that the node's views lie in the new one's memory
    return new


def as_launch_into(node: Node) -> Node:
    """A `fused` call becomes the allocation of its results, and a launch that fills them."""
    if node.target is not pypto.fused.default:
        return node
    (job,), insert = jobs_of(node), Inserter(node)
    buffers = [allocate_like(insert, y.tensor) for y in job.outputs]
    new = add_launch(insert.last, [dataclasses.replace(job, outputs=tuple(map(Place, buffers)))])
    for y, buffer in zip(job.outputs, buffers, strict=True):
        y.tensor.replace_all_uses_with(buffer)
        erase_dead(y.tensor)
    return new


def add_launch(after: Node, jobs: Sequence[Job]) -> Node:
    insert = Inserter(after, origin=jobs[0].outputs[0].tensor)
    lookups = [(j, *lookup) for j, job in enumerate(jobs) for lookup in job.lookups]
    node = insert(
        pypto._fused_into.default,
        [x.tensor for job in jobs for x in job.inputs],
        [y.unrepeated(insert) for job in jobs for y in job.outputs],
        [index for *_, index in lookups],
        [job.spec.to_text() for job in jobs],
        [x for j, number, place, _ in lookups for x in (j, number, int(place.wraps))],
    )
    node.meta["jobs"] = jobs
    node.meta[GROUPS] = [y.group for job in jobs for y in job.outputs]
    return node


def replace_launch(old: Node, jobs: Sequence[Job], after: Node | None = None) -> Node:
    new = add_launch(after or old, jobs)
    sources = old.all_input_nodes
    old.graph.erase_node(old)
    for source in sources:
        erase_dead(source)
    return new


def batch_launches(graph: Graph) -> None:
    """A launch waits for the next one and joins it, if nothing needs its results before that."""
    recent: list[Node] = []
    for node in [node for node in graph.nodes if jobs_of(node)]:
        for earlier in reversed(recent[-_OPEN_LAUNCHES:]):
            if not may_cross(_effects_of(earlier), earlier, node):
                recent.remove(earlier)  # it cannot wait for a later launch either
            elif _may_join(earlier, node):
                recent.remove(earlier)
                earlier, node = as_launch_into(earlier), as_launch_into(node)
                node = replace_launch(node, [*jobs_of(earlier), *jobs_of(node)])
                graph.erase_node(earlier)
        recent.append(as_launch_into(node) if _may_need_more_axes(node) else node)


def _may_need_more_axes(node: Node) -> bool:
    """`fused` has three, and launches once for each position of any other."""
    job = jobs_of(node)[0]
    tensors = [value_of(x.tensor) for x in (*job.inputs, *job.outputs)]
    is_flat = all(
        is_contiguous(x) and (x.dim() < 2 or known_equal(x.shape, tensors[-1].shape))
        for x in tensors
    )
    return tensors[-1].dim() > 3 and not is_flat


@contextlib.contextmanager
def described(graph: Graph, report: Explanation | None) -> Iterator[None]:
    """Goes around the passes that replace `fused` calls by jobs, and keeps the report true."""
    before = {node: node.meta["kernel"] for node in graph.nodes if "kernel" in node.meta}
    yield
    if report is None:
        return
    replaced = {id(kernel) for node, kernel in before.items() if node._erased}
    report.kernels[:] = [kernel for kernel in report.kernels if id(kernel) not in replaced]
    for node in graph.find_nodes(op="call_function", target=pypto._fused_into.default):
        jobs = jobs_of(node)
        names = list(dict.fromkeys(name for job in jobs for name in job.nodes))
        report.kernels.append(FusedKernel(names, write_module(kind_for(jobs)), tiling_of(node)))


def _effects_of(node: Node) -> list[Effect]:
    return [effect for job in jobs_of(node) for effect in job.effects]


def _may_join(earlier: Node, node: Node) -> bool:
    jobs = [*jobs_of(earlier), *jobs_of(node)]
    devices = {value_of(job.outputs[0].tensor).device for job in jobs}
    is_independent = not conflict(_effects_of(earlier), _effects_of(node))
    return len(devices) == 1 and is_independent and fits(jobs)
