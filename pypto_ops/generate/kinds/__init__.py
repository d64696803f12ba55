"""The kinds of generated kernel. Each has its own loop, its own UB budget and its own planner."""

from __future__ import annotations

from pypto_ops.generate.kinds.base import Kind
from pypto_ops.generate.kinds.gemm import BareGemm, Gemm, GemmPair
from pypto_ops.generate.kinds.pointwise import Pointwise
from pypto_ops.generate.kinds.rows import Rows
from pypto_ops.generate.spec import Spec


def kind_of(spec: Spec) -> Kind:
    if spec.products == 2:
        return GemmPair(spec)
    if spec.product:
        return BareGemm(spec) if spec.is_bare_product else Gemm(spec)
    return Rows(spec) if spec.works_by_rows else Pointwise(spec)
