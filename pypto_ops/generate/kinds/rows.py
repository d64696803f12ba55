"""Reductions along rows, with the pointwise ops around them, on the vector cores.

If a band's rows fit one chunk, each input is read once. Wider rows are streamed in passes: a pass
computes again, from the inputs, what its reductions need.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from pypto_ops.generate.kinds.base import CHUNKS, PL_DTYPES, Kind, Shape, indent
from pypto_ops.generate.primitives import REDUCTIONS
from pypto_ops.generate.spec import PER_ROW, SCALAR
from pypto_ops.kernels.common.integers import GROUP
from pypto_ops.kernels.rows import row_stats
from pypto_ops.kernels.tiling import rowwise
from pypto_ops.planning import strides
from pypto_ops.planning.part import Part
from pypto_ops.planning.rows import band_parts, row_key
from pypto_ops.runtime.plan import Plan

_BODY = """\
{tensors}
shape = [pl.min({height}, {chunk} // Width), Width]
line_shape = [1, {height}]
{tiles}

with pl.section_vector():
    first, end = my_bands(tiling)
    for index in pl.range(first, end):
        band = locate_band(tiling, Width, index)
{steps}"""


class Rows(Kind):
    name = "fused_rows"
    key = rowwise.RowKey
    tiling = rowwise.RowTiling
    helpers = (row_stats, rowwise)

    @property
    def chunk(self) -> int | None:
        """Any size will do, since a band may have any number of rows."""
        line_bytes = self.allocation.bytes_per_row * rowwise.MAX_HEIGHT
        chunk = (self.room - self.scalar_bytes - line_bytes) // self.allocation.bytes_per_element
        chunk -= chunk % GROUP if self.spec.integers else 0
        return chunk if chunk >= CHUNKS[-1] else None

    def body(self) -> str:
        return _BODY.format(
            tensors=self._tensors(),
            height=rowwise.MAX_HEIGHT,
            chunk=self.chunk,
            tiles=self._tiles(),
            steps=indent(self.steps, 2),
        )

    def _tensors(self) -> str:
        lines = super()._tensors().splitlines()
        tensors = {name: x for name, x in self.spec.tensors.items() if x.shape != SCALAR}
        for at, (name, tensor) in enumerate(tensors.items()):
            if tensor.shape == PER_ROW:
                lines[at] = f"{name}s = per_row_tensor({name}, {PL_DTYPES[tensor.dtype]}, tiling)"
        return "\n".join(lines)

    def _tiles(self) -> str:
        values = (
            f"{name}_row = make_statistic([{rowwise.MAX_HEIGHT}, Width], Streamed)"
            if name in self.spec.reductions
            else f"{name}_row = make_row_{'integers' if name in self.spec.integers else 'value'}()"
            for name in self.spec.per_row_values
        )
        return "\n".join([super()._tiles(), *values])

    def _write_steps(self) -> list[str]:
        spec, allocation = self.spec, self.allocation
        outputs = [i for i, y in enumerate(spec.outputs) if y.shape != PER_ROW]
        streamed = self._passes(outputs)
        resident = allocation.run(range(len(spec.steps)), outputs)
        ending = allocation.write_rows()
        return [
            *allocation.start_band(),
            "if Streamed:",
            indent(streamed),
            "else:",
            indent(["place = segment(band, 0)", *resident]),
            *ending,
        ]

    def _passes(self, outputs: list[int]) -> list[str]:
        """Pass `n` has the values that come after a chain of `n` reductions."""
        spec, allocation, lines = self.spec, self.allocation, []
        depths: dict[str, int] = {}
        for i, step in enumerate(spec.steps):
            deepest = max((depths.get(name, 0) for name in step.operands), default=0)
            depths[f"v{i}"] = deepest + (step.function in REDUCTIONS)
        for depth in range(max(depths.values(), default=0) + 1):
            known = [x for x in spec.per_row_values if x in depths and depths[x] == depth]
            lines += allocation.compute_rows(int(x[1:]) for x in known if x not in spec.reductions)
            reduced = [x for x in spec.reductions if depths[x] == depth + 1]
            stored = [i for i in outputs if depths.get(spec.outputs[i].value, 0) == depth]
            if reduced or stored:
                steps = self._needed_for(
                    [*reduced, *(spec.outputs[i].value for i in stored)], reduced
                )
                work = allocation.run(steps, stored, is_segment=True)
                lines += ["for col in pl.range(0, tiling.cols, Width):"]
                lines += [indent(["place = segment(band, col)", *work])]
                lines += [allocation.finish(x) for x in reduced]
        return lines or ["pass"]

    def _needed_for(self, values: Iterable[str], reduced: list[str]) -> list[int]:
        """The steps that lead to these values. Other per-row values are known already."""
        needed, steps = set(values), []
        for i, step in reversed(list(enumerate(self.spec.steps))):
            name = f"v{i}"
            if name in needed and (name in reduced or name not in self.spec.per_row_values):
                needed.update(step.operands)
                steps.append(i)
        return steps[::-1]

    def parts(
        self, plan: Plan, shape: Shape, inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[Part]:
        assert self.chunk
        dense = [
            plan.contiguous(x) if known.shape == PER_ROW else strides.with_dense_rows(plan, x)
            for x, known in zip(inputs, self.spec.inputs, strict=True)
        ]
        key = row_key(shape[-1], max_width=self.chunk)
        height = min(rowwise.MAX_HEIGHT, self.chunk // key["Width"])
        return list(band_parts(plan, dense, outputs, shape[-1], key, height))
