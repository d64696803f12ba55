"""Turns a spec's steps into vector ops on one chunk, and lays out the tiles that they need."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from pypto_ops.generate.primitives import PRIMITIVES
from pypto_ops.generate.spec import DTYPES, PRODUCT, Spec
from pypto_ops.ir.enums import MEMORIES, MemorySpace
from pypto_ops.kernels.tiling.elementwise import CHUNK
from pypto_ops.kernels.tiling.gemm import MAX_TILE

# In elements. Below the last, an op costs more to issue than to run, and splitting the chain wins.
_CHUNKS = (CHUNK, CHUNK // 2, CHUNK // 4)
_SHARED_TILES = {"narrow_bf16": "bf16", "narrow_fp16": "fp16", "mask": "bool"}


class Buffer(NamedTuple):
    name: str
    dtype: str
    slots: int  # two for a tensor's ring, and one for a tile that only vector ops touch

    @property
    def bytes_per_element(self) -> int:
        return self.slots * DTYPES[self.dtype].itemsize


class Allocation:
    """Gives each value a tile from when it is computed until its last use.

    Tensor `x0` or `y0` has its chunk in the tile `x0_chunk` or `y0_chunk`. An fp32 input is read
    there, and an fp32 output is computed there. The product is in `value`, which is then reused.
    """

    def __init__(self, spec: Spec):
        self._spec = spec
        self._last_use = {name: i for i, step in enumerate(spec.steps) for name in step.operands}
        self._scratch: list[str] = []
        self._free: list[str] = []
        self._tiles = {f"c{i}": f"tiling.c{i}" for i in range(len(spec.constants))}
        self._tiles[PRODUCT] = "value"
        self.statements: list[str] = []

        for name in dict.fromkeys(x.value for x in spec.outputs if not x.value.startswith("v")):
            self._write_outputs(name)
        for index in range(len(spec.steps)):
            self._compute(index)

        code = "\n".join(self.statements)
        self.buffers = [
            *(Buffer(f"x{i}", x.dtype, 2) for i, x in enumerate(spec.inputs)),
            *(Buffer(f"y{i}", y.dtype, 2) for i, y in enumerate(spec.outputs)),
            *(Buffer(name, "fp32", 1) for name in self._scratch),
            *(Buffer(name, dtype, 1) for name, dtype in _SHARED_TILES.items() if name in code),
        ]

    @property
    def chunk(self) -> int | None:
        """The largest chunk whose tiles fit the UB, beside a vector core's half of the product."""
        room = MEMORIES[MemorySpace.Vec].capacity
        if self._spec.product:
            room -= MAX_TILE // 2 * MAX_TILE * 4
        needed = sum(buffer.bytes_per_element for buffer in self.buffers)
        return next((chunk for chunk in _CHUNKS if chunk * needed <= room), None)

    def _compute(self, index: int) -> None:
        name, step = f"v{index}", self._spec.steps[index]
        primitive = PRIMITIVES[step.function]
        operands = [self._read(operand) for operand in step.operands]
        dying = [self._tiles[x] for x in dict.fromkeys(step.operands) if self._last_use[x] == index]
        scratch = {field: self._take() for field in primitive.scratch}
        if primitive.in_place:
            self._release(dying[::-1])
        outputs = enumerate(self._spec.outputs)
        direct = (f"y{i}_chunk" for i, y in outputs if (y.value, y.dtype) == (name, "fp32"))
        out = self._tiles[name] = next(direct, None) or self._take()
        self.statements += primitive.code.format(*operands, out=out, **scratch).splitlines()
        self._release([*scratch.values(), *([] if primitive.in_place else dying)])
        self._write_outputs(name)
        if name not in self._last_use:
            self._release([out])

    def _read(self, name: str) -> str:
        """A narrow input is widened at its first use."""
        if name not in self._tiles:
            tile, dtype = f"{name}_chunk", self._spec.inputs[int(name[1:])].dtype
            self._tiles[name] = tile if dtype == "fp32" else self._take()
            if dtype != "fp32":
                self._cast(self._tiles[name], tile, dtype, "CAST_NONE")
        return self._tiles[name]

    def _write_outputs(self, name: str) -> None:
        tile = self._read(name)
        for i, output in enumerate(self._spec.outputs):
            if output.value != name or tile == f"y{i}_chunk":
                continue
            if output.dtype == "fp32":
                # Huawei's compiler takes no mutex for a move from a tile that has none.
                self.statements.append(f"pl.mul(y{i}_chunk, {tile}, 1.0)")
            else:
                self._cast(f"y{i}_chunk", tile, output.dtype, "CAST_RINT")

    def _cast(self, to: str, source: str, narrow_dtype: str, mode: str) -> None:
        """The vector unit converts bytes only from and to fp16."""
        path = [source, "narrow_fp16", to] if narrow_dtype == "bool" else [source, to]
        self.statements += [
            f"pl.cast({after}, {before}, mode=pl.RoundMode.{mode})"
            for before, after in itertools.pairwise(path)
        ]

    def _take(self) -> str:
        if self._free:
            return self._free.pop()
        self._scratch.append(f"t{len(self._scratch)}")
        return self._scratch[-1]

    def _release(self, tiles: list[str]) -> None:
        self._free += [tile for tile in tiles if tile == "value" or tile in self._scratch]
