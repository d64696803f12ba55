"""A matrix product on the cube core, and its epilogue on the vector cores."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from pypto_ops.generate.kinds.base import PL_DTYPES, UB_BYTES, Kind, Shape, indent
from pypto_ops.kernels.common import handoff
from pypto_ops.kernels.tiling import epilogue, gemm
from pypto_ops.planning.gemm import gemm_parts
from pypto_ops.planning.part import Part
from pypto_ops.runtime.plan import Plan

# Cutting a product's rows into shorter runs than this costs more than copying an input.
_MIN_ROWS = 64

_BODY = """\
{tensors}
product = open_product(pl.DT_FP32, Split)
shape = chunk_shape({chunk_rows}, Split)
{tiles}

first, end = my_tiles(cube, tiling)
for index in pl.range(first, end):
    share = produce(product, cube, tiling, index)
    with pl.section_vector():
        for row in pl.range(0, share.rows, shape[0]):
            place = locate_chunk(share, row, shape)
            value = product_chunk(product, pl.DT_FP32, shape, row, place)
{steps}
        release_ub(product)
close_ub_channel(product)"""


class Gemm(Kind):
    name = "fused_matmul"
    key: ClassVar[type] = epilogue.EpilogueKey
    tiling = gemm.GemmTiling
    helpers = (handoff, epilogue, gemm)
    operands = ("a", "b")
    room = UB_BYTES - gemm.MAX_TILE // 2 * gemm.MAX_TILE * 4  # beside half of the fp32 product

    def body(self) -> str:
        assert self.chunk
        return _BODY.format(
            tensors=self._tensors(),
            chunk_rows=self.chunk // gemm.MAX_TILE,
            tiles=self._tiles(),
            steps=indent(self.steps, 3),
        )

    def _tensors(self) -> str:
        assert self.spec.product
        dtype = PL_DTYPES[self.spec.product]
        cube = f"cube = set_up_cube(a, b, {dtype}, tiling, TransA, TransB, Overlap)"
        return f"{cube}\n{super()._tensors()}"

    def can_work_in(self, own: Shape, view: Shape) -> bool:
        """The view must be a batch of products too: it splits the batch, or the rows of one."""
        if view[-2:] == own[-2:]:
            return True
        return len(own) == 2 and len(view) > 2 and view[-1] == own[-1] and view[-2] >= _MIN_ROWS

    def parts(
        self, plan: Plan, shape: Shape, inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[Part]:
        a, b, *extras = inputs
        a = plan.reshape(a, (*shape[:-1], a.size(-1)))
        b = b if b.dim() == 2 else plan.reshape(b, (*shape[:-2], *b.shape[-2:]))
        return gemm_parts(plan, a, b, extras, outputs, vector_ops=self.spec.vector_ops)


class BareGemm(Gemm):
    """With no epilogue, the cube core stores the result by itself."""

    key = gemm.GemmKey

    def body(self) -> str:
        return f"{self._tensors()}\nmultiply_and_store(y0s, cube, tiling)"
