"""Several pointwise jobs in one launch, each of which reads and writes tensors where they lie.

The jobs run one after another on the same tiles. Any tensor may have strides, or be a *table* whose
leading axes are looked up in index tensors.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pypto_ops.generate.allocation import Buffer
from pypto_ops.generate.kinds.base import CHUNKS, indent
from pypto_ops.generate.kinds.pointwise import Pointwise
from pypto_ops.generate.spec import MAX_STEPS, MAX_TENSORS, SCALAR, Spec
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
if start < stop:
{scalars}
    for index in pl.range(start, stop):
        place = locate(tiling.sizes{job}, shape, index)
{steps}"""


class Job(NamedTuple):
    spec: Spec  # pointwise, and with one frame
    tables: tuple[int, ...] = ()  # for each index tensor, the number of the tensor that it indexes


class Placed(Pointwise):
    name = "fused_into"
    key = strided.StridedKey
    helpers = (strided, share)  # type: ignore[assignment]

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
        buffers, specs = self.buffers, [job.spec for job in self.jobs]
        # A ring takes two mutex ids, and so may the reading of a scalar.
        rings = sum(x.slots > 1 for x in buffers)
        rings += sum(
            x.shape == SCALAR for spec in specs for x in spec.inputs if x.dtype in ("bf16", "fp16")
        )
        if (
            len(specs) > MAX_JOBS
            or rings > MAX_TENSORS
            or len(self.parameters()) > MAX_POINTERS
            or sum(len(spec.steps) for spec in specs) > MAX_STEPS
            or len({x.name for x in buffers}) < len(buffers)  # a tile cannot have two dtypes
        ):
            return None
        room = self.room - sum(kind.scalar_bytes for kind in self._kinds)
        needed = sum(x.itemsize for x in buffers)
        return next((chunk for chunk in CHUNKS if chunk * needed <= room), None)

    def parameters(self) -> dict[str, str]:
        """An index tensor is taken as bytes, since its item size is in the TilingData."""
        dtypes: dict[str, str] = {}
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
        jobs = [
            _JOB.format(
                job=j,
                scalars=indent(self._renamed(j, kind.scalar_reads())),
                steps=indent([*self._matrices(j), *self._renamed(j, _steps_of(kind))], 2),
            ).replace("\n\n", "\n")
            for j, kind in enumerate(self._kinds)
        ]
        tiles = dict.fromkeys(x for kind in self._kinds for x in kind.declarations())
        return _BODY.format(chunk=self.chunk, tiles="\n".join(tiles), jobs=indent(jobs))

    def _matrices(self, j: int) -> Iterator[str]:
        job, arrays = self.jobs[j], f"tiling.sizes{j}, tiling.strides{j}"
        for number, (name, tensor) in enumerate(job.spec.tensors.items()):
            indices = [i for i, table in enumerate(job.tables) if table == number]
            offset = " + ".join(f"look_up(i{i}_{j}, tiling.lookup{i}_{j}, place)" for i in indices)
            if tensor.shape != SCALAR:
                arguments = f"{name}_{j}, {arrays}, {number}, place, {offset or 0}"
                yield f"{name}s_{j} = matrix_at({arguments})"

    def _renamed(self, j: int, lines: list[str]) -> Iterator[str]:
        """Each job has its own pointers, tensors, scalars and constants."""
        first = sum(len(earlier.spec.constants) for earlier in self.jobs[:j])
        for line in lines:
            line = re.sub(r"\btiling\.c(\d+)", lambda x: f"tiling.c{first + int(x[1])}", line)
            yield re.sub(r"\b[xy]\d+(s|_value|_chunk)?\b", rf"\g<0>_{j}", line)


def _steps_of(kind: Pointwise) -> list[str]:
    if not _is_plain_copy(kind.spec):
        return kind.steps
    stores = (f"pl.store(y{i}s, x0_chunk, place.offsets)" for i in range(len(kind.spec.outputs)))
    return ["x0_chunk = load(x0_ring, x0s, place)", *stores]


def _is_plain_copy(spec: Spec) -> bool:
    """Then no vector op has to touch its bits."""
    tensors = {(x.dtype, x.shape) for x in spec.tensors.values()}
    return not spec.steps and len(spec.inputs) == len(tensors) == 1
