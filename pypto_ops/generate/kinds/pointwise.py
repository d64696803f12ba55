"""A chain of pointwise ops on the vector cores."""

from __future__ import annotations

from torch import Tensor

from pypto_ops.generate.kinds.base import Kind, Shape, indent
from pypto_ops.kernels.tiling import elementwise
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.planning.part import Part
from pypto_ops.runtime.plan import Plan

_BODY = """\
{tensors}
count = {chunk}
width = pl.min(Width, count)
shape = chunk_shape(width, count)
{tiles}

with pl.section_vector():
    first, end = my_chunks(tiling, width, count)
    for index in pl.range(first, end):
        place = locate(tiling, width, index, count)
{steps}"""


class Pointwise(Kind):
    name = "fused_pointwise"
    key = elementwise.ElementwiseKey
    tiling = elementwise.ElementwiseTiling
    helpers = (elementwise,)
    strides_per_input = 2

    def body(self) -> str:
        steps = indent(self.steps, 2)
        return _BODY.format(
            tensors=self._tensors(), chunk=self.chunk, tiles=self._tiles(), steps=steps
        )

    def parts(
        self, plan: Plan, shape: Shape, inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[Part]:
        return elementwise_parts(plan, inputs, outputs)
