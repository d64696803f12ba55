"""Several products in one launch, each with its own sizes, epilogue and outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from pypto_ops.generate import combine
from pypto_ops.generate.kinds.base import PL_DTYPES, indent
from pypto_ops.generate.kinds.gemm import Gemm
from pypto_ops.generate.spec import SCALAR, Spec
from pypto_ops.kernels.tiling import gemm

MAX_SIBLINGS = 4
# What each product has in the TilingData, besides its strides.
SIZES = [*(x.name for x in dataclasses.fields(Gemm.tiling) if x.name != "strides"), "first_block"]

_LOOP = """\
first{i}, end{i} = my_tiles(cube{i}, tiling{i})
for index{i} in pl.range(first{i}, end{i}):
    share = produce(product, cube{i}, tiling{i}, index{i})
    with pl.section_vector():
        for row in pl.range(0, share.rows, shape[0]):
            place = locate_chunk(share, row, shape)
            value = product_chunk(product, pl.DT_FP32, shape, row, place)
{steps}
        release_ub(product)"""


class Siblings(Gemm):
    """The products share the cube core's tiles, and each has a loop of its own.

    The kernel takes the operands of each product in turn, then all inputs, and then all outputs.
    """

    name = "fused_matmuls"

    def __init__(self, members: Sequence[Spec]):
        self.members = members
        self.operands = tuple(f"{x}{i}" for i in range(len(members)) for x in "ab")
        super().__init__(functools.reduce(lambda x, y: combine.append(x, y, {}), members))

    def _numbers(self, field: str, member: int) -> range:
        """Of a member's inputs, steps or outputs in the joined spec."""
        counts = [len(getattr(spec, field)) for spec in self.members]
        return range(sum(counts[:member]), sum(counts[: member + 1]))

    def _write_steps(self) -> list[str]:
        return [
            "\n".join(self.allocation.run(self._numbers("steps", i), self._numbers("outputs", i)))
            for i in range(len(self.members))
        ]

    def fields(self) -> list[str]:
        fields = []
        for i, spec in enumerate(self.members):
            fields += [f"{name}_{i}: int" for name in SIZES]
            fields.append(f'strides_{i}: "int[{self.strides_per_input * (2 + len(spec.inputs))}]"')
        return fields

    def body(self) -> str:
        assert self.chunk
        loops = (_LOOP.format(i=i, steps=indent([x], 3)) for i, x in enumerate(self.steps))
        lines = [
            self._tensors(),
            "product = open_product(pl.DT_FP32, Split)",
            f"shape = chunk_shape({self.chunk // gemm.MAX_TILE}, Split)",
            self._tiles(),
            *(f"\n{loop}" for loop in loops),
            "close_ub_channel(product)",
        ]
        return "\n".join(lines)

    def _tensors(self) -> str:
        assert self.spec.product
        dtype, lines = PL_DTYPES[self.spec.product], []
        for i in range(len(self.members)):
            fields = (f"{name}=tiling.{name}_{i}," for name in (*SIZES, "strides"))
            lines.append(f"tiling{i} = pl.make_tuple(\n{indent(fields)}\n)")
            operands = f"a{i}, b{i}, {dtype}, tiling{i}"
            if i == 0:
                lines.append(f"cube0 = set_up_cube({operands}, TransA, TransB, Overlap)")
            else:
                lines.append(f"cube{i} = next_product(cube0, {operands})")
            for number, x in enumerate(self._numbers("inputs", i), 2):
                kind = PL_DTYPES[self.spec.inputs[x].dtype]
                if self.spec.inputs[x].shape != SCALAR:
                    lines.append(f"x{x}s = input_tensor(x{x}, {kind}, tiling{i}, {number})")
            for y in self._numbers("outputs", i):
                kind = PL_DTYPES[self.spec.outputs[y].dtype]
                lines.append(f"y{y}s = output_tensor(y{y}, {kind}, tiling{i})")
        return "\n".join(lines)


class BareSiblings(Siblings):
    """If no product has an epilogue, the cube core stores the results by itself."""

    key = gemm.GemmKey

    def body(self) -> str:
        stores = (
            f"multiply_and_store(y{i}s, cube{i}, tiling{i})" for i in range(len(self.members))
        )
        return "\n".join([self._tensors(), *stores])


def siblings_of(members: Sequence[Spec]) -> Siblings:
    return (BareSiblings if all(x.is_bare_product for x in members) else Siblings)(members)
