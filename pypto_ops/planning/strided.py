"""Plans the jobs of a kernel built on `kernels/tiling/strided.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pypto_ops.kernels.tiling.strided import BATCH_AXES, WIDTHS, count_chunks
from pypto_ops.planning import strides
from pypto_ops.runtime.tensors import span


class Lookup(NamedTuple):
    table: int  # the number of the tensor whose next leading axis it indexes
    indices: Tensor
    wraps: bool  # whether a negative index counts from the end


class JobLayout(NamedTuple):
    sizes: list[int]  # of the five axes
    arrays: list[list[int]]  # the strides, and then each lookup

    def chunks(self, shape: Sequence[int]) -> int:
        return count_chunks([0, *self.sizes], shape)


def job_shape(tensors: Sequence[Tensor], lookups: Sequence[Lookup]) -> Sequence[int]:
    """What the index tensors, and the axes that they do not index, broadcast to."""
    shapes = [x.shape[_indexed_axes(lookups, number) :] for number, x in enumerate(tensors)]
    return torch.broadcast_shapes(*shapes, *(x.indices.shape for x in lookups))


def lay_out(
    tensors: Sequence[Tensor], lookups: Sequence[Lookup], scalars: Sequence[int]
) -> JobLayout | None:
    """None if the job has too many axes. It works in the order of its last tensor, an output.

    The tensors whose numbers are in `scalars` are not transferred, so their strides do not matter.
    """
    shape, count = job_shape(tensors, lookups), len(tensors)
    steps = [_strides_in(shape, x, _indexed_axes(lookups, i)) for i, x in enumerate(tensors)]
    steps = [steps[-1] if i in scalars else x for i, x in enumerate(steps)]
    steps += [_strides_in(shape, x.indices, 0) for x in lookups]
    axes = [strides.Axis(n, s) for n, s in zip(shape, zip(*steps, strict=True), strict=True)]
    axes = strides.collapse(sorted(axes, key=lambda x: x.strides[count - 1], reverse=True))

    # A chunk is one transfer for each tensor, so no index may change inside it.
    def take(fits: list[strides.Axis]) -> strides.Axis:
        if not fits:
            return strides.Axis(1, (0,) * len(steps))
        return axes.pop(axes.index(max(fits, key=lambda x: x.size)))

    cols = take([x for x in axes if x.strides == (1,) * count + (0,) * len(lookups)])
    rows = take([x for x in axes if not any(x.strides[count:])])
    if rows.size == 1:  # a store's rows cannot overlap, even if there is only one
        rows = strides.Axis(1, (cols.size,) * len(steps))
    if len(axes) > BATCH_AXES:
        return None
    batch = strides.pad(axes, BATCH_AXES, len(steps))

    table = strides.table([*batch, rows], 0)
    arrays = [table[: 4 * count]]
    for i, (number, index, wraps) in enumerate(lookups):
        axis, first = _indexed_axes(lookups[:i], number), 4 * (count + i)
        size, step = tensors[number].size(axis), tensors[number].stride(axis)
        items = span(index) // index.itemsize, index.itemsize
        arrays.append([*table[first : first + 3], *items, -size if wraps else 0, size, step])
    return JobLayout([x.size for x in (*batch, rows, cols)], arrays)


def split(
    tensors: Sequence[Tensor], lookups: Sequence[Lookup]
) -> Iterator[tuple[list[Tensor], list[Lookup]]]:
    """The job's part at each position of its shortest axis, which so has one axis fewer."""
    shape = job_shape(tensors, lookups)
    size, axis = min((n, i - len(shape)) for i, n in enumerate(shape) if n > 1)

    def part(x: Tensor, position: int) -> Tensor:
        is_broadcast = x.dim() < -axis or x.size(axis) == 1
        return x if is_broadcast else x.narrow(axis, position, 1)

    for i in range(size):
        indices = [x._replace(indices=part(x.indices, i)) for x in lookups]
        yield [part(x, i) for x in tensors], indices


def best_chunk(layouts: Sequence[JobLayout], elements: int) -> list[int]:
    """The shape that needs the fewest chunks. Of equal ones, the widest has the longest runs."""
    shapes = [[elements // width, width] for width in reversed(WIDTHS) if width <= elements]
    return min(shapes, key=lambda shape: sum(x.chunks(shape) for x in layouts))


def _indexed_axes(lookups: Sequence[Lookup], number: int) -> int:
    return sum(x.table == number for x in lookups)


def _strides_in(shape: Sequence[int], tensor: Tensor, skipped: int) -> list[int]:
    pairs = zip(tensor.shape[skipped:], tensor.stride()[skipped:], strict=True)
    steps = [0 if size == 1 else step for size, step in pairs]
    return [0] * (len(shape) - len(steps)) + steps
