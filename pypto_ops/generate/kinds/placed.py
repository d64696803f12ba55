"""Several pointwise jobs in one launch, each of which reads and writes tensors where they lie.

The jobs run one after another on the same tiles. Any tensor may have strides, or be a *table* whose
leading axes are looked up in index tensors.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from pypto_ops.generate.allocation import Buffer
from pypto_ops.generate.kinds.base import CHUNKS, UB_BYTES, indent
from pypto_ops.generate.kinds.pointwise import Pointwise
from pypto_ops.generate.spec import MAX_STEPS, MAX_TENSORS, Spec
from pypto_ops.kernels.common import share
from pypto_ops.kernels.tiling import strided

# These bound a kernel's text, and keep its arguments within a few kilobytes.
MAX_JOBS, MAX_POINTERS = 16, 48

_BODY = """\
count = {chunk}
width = pl.min(Width, count)
shape = [count // width, width]
{tiles}

with pl.section_vector():
    first, end = my_share(tiling.chunks)
{jobs}"""

_JOB = """\
start, stop = chunks_in_job(tiling.sizes{job}, shape, first, end)
for index in pl.range(start, stop):
    place = locate(tiling.sizes{job}, shape, index)
{steps}"""


class Job(NamedTuple):
    spec: Spec  # pointwise, and with one frame
    tables: tuple[int, ...] = ()  # for each index tensor, the number of the tensor that it indexes


class Placed(Pointwise):
    name = "fused_into"
    key = strided.StridedKey  # type: ignore[assignment]
    helpers = (strided, share)

    def __init__(self, jobs: Sequence[Job]):
        self.jobs = jobs
        self._kinds = [Pointwise(job.spec) for job in jobs]
        constants = tuple(x for job in jobs for x in job.spec.constants)
        self.spec = dataclasses.replace(jobs[0].spec, constants=constants)

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(x for kind in self._kinds for x in kind.allocation.buffers))

    @property
    def chunk(self) -> int | None:
        """None too if the jobs cannot share a launch."""
        buffers = self.buffers
        if (
            len(self.jobs) > MAX_JOBS
            or len(self.parameters()) > MAX_POINTERS
            or sum(len(job.spec.steps) for job in self.jobs) > MAX_STEPS
            or len({x.name for x in buffers}) < len(buffers)  # a tile cannot have two dtypes
            or sum(x.slots for x in buffers if x.slots > 1) > 2 * MAX_TENSORS
        ):
            return None
        needed = sum(x.itemsize for x in buffers)
        return next((chunk for chunk in CHUNKS if chunk * needed <= UB_BYTES), None)

    def parameters(self) -> dict[str, str]:
        """An index tensor is taken as bytes, since its item size is in the TilingData."""
        dtypes = {}
        for j, job in enumerate(self.jobs):
            dtypes |= {f"{name}_{j}": x.dtype for name, x in job.spec.tensors.items()}
            dtypes |= {f"i{i}_{j}": "bool" for i in range(len(job.tables))}
        return dtypes

    def fields(self) -> list[str]:
        fields = ["chunks: int"]
        for j, job in enumerate(self.jobs):
            fields += [f'sizes{j}: "int[6]"', f'strides{j}: "int[{4 * len(job.spec.tensors)}]"']
            fields += [f'lookup{i}_{j}: "int[8]"' for i in range(len(job.tables))]
        return fields

    def body(self) -> str:
        jobs = [_JOB.format(job=j, steps=indent(self._steps_of(j))) for j in range(len(self.jobs))]
        tiles = dict.fromkeys(x for kind in self._kinds for x in kind._tiles().splitlines())
        return _BODY.format(chunk=self.chunk, tiles="\n".join(tiles), jobs=indent(jobs))

    def _steps_of(self, j: int) -> list[str]:
        job, lines = self.jobs[j], []
        for number, name in enumerate(job.spec.tensors):
            indices = [i for i, table in enumerate(job.tables) if table == number]
            offsets = [f"look_up(i{i}_{j}, tiling.lookup{i}_{j}, place)" for i in indices]
            arrays = f"tiling.sizes{j}, tiling.strides{j}"
            lines.append(
                f"{name}s_{j} = matrix_at({name}_{j}, {arrays}, {number}, place, "
                f"{' + '.join(offsets) or 0})"
            )
        if _is_plain_copy(job.spec):  # so no vector op has to touch its bits
            stores = (
                f"pl.store(y{i}s_{j}, x0_chunk, place.offsets)"
                for i in range(len(job.spec.outputs))
            )
            return [*lines, f"x0_chunk = load(x0_ring, x0s_{j}, place)", *stores]
        first = sum(len(earlier.spec.constants) for earlier in self.jobs[:j])
        for step in self._kinds[j].steps:
            step = re.sub(r"\btiling\.c(\d+)", lambda x: f"tiling.c{first + int(x[1])}", step)
            lines.append(re.sub(r"\b[xy]\d+s\b", rf"\g<0>_{j}", step))
        return lines


def _is_plain_copy(spec: Spec) -> bool:
    tensors = {(x.dtype, x.shape) for x in spec.tensors.values()}
    return not spec.steps and len(spec.inputs) == len(tensors) == 1
