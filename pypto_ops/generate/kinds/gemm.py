"""A matrix product on the cube core, and its epilogue on the vector cores."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from pypto_ops.generate.kinds.base import PL_DTYPES, UB_BYTES, Kind, Shape, indent
from pypto_ops.kernels.common import handoff
from pypto_ops.kernels.tiling import epilogue, gemm, gemm_pair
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

_PAIR_BODY = """\
cube = set_up_cube(a, b, {dtype}, tiling, TransA, TransB, Overlap, 2)
{tensors}
pair = open_pair(cube, b1, {dtype}, tiling, Split)
shape = chunk_shape({chunk_rows}, Split, {width})
{tiles}

first, end = my_tiles(cube, tiling)
for index in pl.range(first, end):
    share = produce_pair(pair, cube, tiling, index)
    with pl.section_vector():
        for row in pl.range(0, share.rows, shape[0]):
            place = locate_chunk(share, row, shape)
            value = product_chunk(pair.first, pl.DT_FP32, shape, row, place)
            value1 = product_chunk(pair.second, pl.DT_FP32, shape, row, place)
{steps}
        release_ub(pair.first)
        release_ub(pair.second)
close_ub_channel(pair.first)
close_ub_channel(pair.second)"""


class Gemm(Kind):
    name = "fused_matmul"
    key: ClassVar[type] = epilogue.EpilogueKey
    tiling = gemm.GemmTiling
    helpers = (handoff, epilogue, gemm, gemm_pair)
    operands: tuple[str, ...] = ("a", "b")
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
        count = len(self.operands)
        a = plan.reshape(inputs[0], (*shape[:-1], inputs[0].size(-1)))
        b, *others = (
            x if x.dim() == 2 else plan.reshape(x, (*shape[:-2], *x.shape[-2:]))
            for x in inputs[1:count]
        )
        b1 = others[0] if others else None
        return gemm_parts(plan, a, b, inputs[count:], outputs, (), self.spec.vector_ops, b1)


class GemmPair(Gemm):
    """Two products that share `a` and an epilogue, as in a gated MLP."""

    name = "fused_matmul_pair"
    operands = ("a", "b", "b1")

    def body(self) -> str:
        assert self.chunk and self.spec.product
        return _PAIR_BODY.format(
            dtype=PL_DTYPES[self.spec.product],
            tensors=Kind._tensors(self),
            chunk_rows=self.chunk // gemm.HALF_TILE,
            width=gemm.HALF_TILE,
            tiles=self._tiles(),
            steps=indent(self.steps, 3),
        )


class BareGemm(Gemm):
    """With no epilogue, the cube core stores the result by itself."""

    key = gemm.GemmKey

    def body(self) -> str:
        return f"{self._tensors()}\nmultiply_and_store(y0s, cube, tiling)"
