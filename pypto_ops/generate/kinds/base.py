"""What every kind of generated kernel provides, and the lines of source that they share."""

from __future__ import annotations

import abc
import dataclasses
import textwrap
from collections.abc import Iterable
from types import ModuleType
from typing import ClassVar

from torch import Tensor

from pypto_ops.generate.allocation import Allocation
from pypto_ops.generate.spec import SCALAR, Spec
from pypto_ops.ir.enums import MEMORIES, MemorySpace
from pypto_ops.kernels.tiling.elementwise import CHUNK
from pypto_ops.planning.part import Part
from pypto_ops.runtime.plan import Plan

Shape = tuple[int, ...]
PL_DTYPES = {
    "fp32": "pl.DT_FP32",
    "bf16": "pl.DT_BF16",
    "fp16": "pl.DT_FP16",
    "bool": "pl.DT_UINT8",
    "int32": "pl.DT_INT32",
    "int64": "pl.DT_INT64",
}
_SCALAR_READERS = {"bf16": "read_widened", "fp16": "read_widened", "bool": "read_truth"}
_SCALAR_BYTES = 96  # of the UB, for `read_widened`
_COLUMN_BYTES = 128  # for one number in each row of an epilogue's chunk
UB_BYTES = MEMORIES[MemorySpace.Vec].capacity
# In elements. Below the last, an op costs more to issue than to run, and splitting the chain wins.
CHUNKS = (CHUNK, CHUNK // 2, CHUNK // 4)


class Kind(abc.ABC):
    name: ClassVar[str]  # of the kernel
    key: ClassVar[type]  # its tiling key
    tiling: ClassVar[type]  # the TilingData that its planner fills in
    helpers: ClassVar[tuple[ModuleType, ...]]  # the modules whose functions its body calls
    operands: tuple[str, ...] = ()  # the tensors that come before the spec's inputs
    strides_per_input: ClassVar[int] = 3
    room: ClassVar[int] = UB_BYTES  # for the tiles of a chunk

    def __init__(self, spec: Spec):
        self.spec = spec
        self.allocation = Allocation(spec)
        self.steps = self._write_steps()

    @property
    def stride_count(self) -> int:
        return self.strides_per_input * (len(self.operands) + len(self.spec.inputs))

    # The kernel's source

    def parameters(self) -> dict[str, str]:
        """The dtype of each pointer that the kernel takes, in order."""
        dtypes = dict.fromkeys(self.operands, self.spec.product or "")
        return dtypes | {name: tensor.dtype for name, tensor in self.spec.tensors.items()}

    def fields(self) -> list[str]:
        """Of its TilingData, before the constants. Huawei's compiler does not see a base class."""
        sizes = [f"{x.name}: int" for x in dataclasses.fields(self.tiling) if x.name != "strides"]
        return [*sizes, f'strides: "int[{self.stride_count}]"']

    @property
    def chunk(self) -> int | None:
        """How many elements are computed at once. None if the tiles do not fit the UB."""
        needed = self.allocation.bytes_per_element
        room = self.room - self.scalar_bytes - _COLUMN_BYTES * bool(self.spec.spread_inputs)
        return next((chunk for chunk in CHUNKS if chunk * needed <= room), None)

    @property
    def scalar_bytes(self) -> int:
        return _SCALAR_BYTES * sum(x.shape == SCALAR for x in self.spec.inputs)

    @abc.abstractmethod
    def body(self) -> str: ...

    def _write_steps(self) -> list[str]:
        """The work on one chunk, or on one band of rows."""
        return self.allocation.run(range(len(self.spec.steps)), range(len(self.spec.outputs)))

    def _tensors(self) -> str:
        inputs = (
            f"x{i}s = input_tensor(x{i}, {PL_DTYPES[x.dtype]}, tiling, {len(self.operands) + i})"
            for i, x in enumerate(self.spec.inputs)
            if x.shape != SCALAR
        )
        outputs = (
            f"y{i}s = output_tensor(y{i}, {PL_DTYPES[y.dtype]}, tiling)"
            for i, y in enumerate(self.spec.outputs)
        )
        return "\n".join([*inputs, *outputs])

    def _tiles(self) -> str:
        reads = self.scalar_reads()
        section = ["with pl.section_vector():", indent(reads)] if reads else []
        return "\n".join([*self.declarations(), *section])

    def declarations(self) -> list[str]:
        lines = []
        for buffer in self.allocation.buffers:
            name, dtype = buffer.name, PL_DTYPES[buffer.dtype]
            shape = "line_shape" if buffer.is_line else "shape"
            if buffer.slots == 2:
                lines.append(f"{name}_ring = make_ring({shape}, {dtype})")
            else:
                lines.append(f"{name} = pl.make_tile(pl.TileType(shape={shape}, dtype={dtype}))")
        if self.spec.spread_inputs:
            lines.append("row_values = make_column(pl.max(shape[0], 8))")
        return lines

    def scalar_reads(self) -> list[str]:
        return [
            f"{name}_value = {_SCALAR_READERS.get(x.dtype, 'read_element')}"
            f"({name}, {PL_DTYPES[x.dtype]})"
            for name, x in self.spec.tensors.items()
            if x.shape == SCALAR and name in self.spec.used_values
        ]

    # Its launches

    def can_work_in(self, own: Shape, view: Shape) -> bool:
        """Whether the kernel computes the same if its tensors all take the shape of this view."""
        return True

    @abc.abstractmethod
    def parts(
        self, plan: Plan, shape: Shape, inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[Part]:
        """The launches. The spec's tensors have been given `shape`, and the `operands` have not."""


def indent(lines: Iterable[str], levels: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)
