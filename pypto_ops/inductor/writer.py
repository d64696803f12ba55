"""Writes a spec as the source of a PyPTO Pro module: a TilingData class and one kernel.

Sizes, strides and constants all travel in the TilingData, so the text depends on none of them.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator

from pypto_ops.inductor.spec import PRODUCT, Spec
from pypto_ops.ir.enums import MEMORIES, MemorySpace
from pypto_ops.kernels.gemm import GemmKey

_LARGEST_TILE = max(GemmKey.TileN.values)
_ITEM_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*"}

_MODULE = '''\
"""out = {formula}"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import {imports}


@dataclass
class Tiling(gemm.GemmTiling):
{fields}


@pl.jit(tiling_key=gemm.{key})
def fused_matmul(
{parameters}
    tiling: Tiling,
):
    cube = gemm.set_up_cube(a, b, {dtype}, tiling, TransA, TransB, TileM, TileN)
    result = gemm.output_tensor(out, {result_dtype}, tiling)
{body}
'''

_PLAIN_BODY = """\
with pl.section_cube():
    first, end = gemm.my_tiles(tiling)
    for index in pl.range(first, end):
        at = gemm.locate(tiling, index)
        pl.store(result, gemm.multiply(cube, at), [at.outer, at.inner, at.row, at.col])"""

_EPILOGUE_BODY = """\
{tensors}
product = gemm.open_product(TileM, TileN, Split)
chunk_rows = {chunk_rows} if Split else TileM
shape = [chunk_rows, TileN]
base = gemm.product_rows(TileM, Split) * TileN * 4
count = chunk_rows * TileN
{tiles}

first, end = gemm.my_tiles(tiling)
for index in pl.range(first, end):
    at = gemm.locate(tiling, index)
    share = gemm.produce(product, cube, at, Split)
    with pl.section_vector():
        for row in pl.range(0, share.rows, chunk_rows):
            rows = pl.min(chunk_rows, share.rows - row)
            offsets = [at.outer, at.inner, share.row + row, at.col]
            place = pl.make_tuple(offsets=offsets, shape=[rows, at.cols])
            value = product[row : row + rows, 0 : at.cols]
{steps}
    gemm.release_product()
gemm.close_product()"""


def write_module(spec: Spec) -> str:
    dtypes = {"a": spec.dtype, "b": spec.dtype}
    dtypes |= {f"x{i}": x.dtype for i, x in enumerate(spec.inputs)}
    dtypes["out"] = spec.result_dtype
    fields = [f"{field}: int" for i in range(len(spec.inputs)) for field in _stride_fields(i)]
    fields += [f"c{i}: float" for i in range(len(spec.constants))]
    return _MODULE.format(
        formula=_formula(spec),
        imports="chunks, gemm" if spec.steps else "gemm",
        fields=_indent(fields or ["pass"]),
        key="EpilogueKey" if spec.steps else "GemmKey",
        parameters=_indent([f"{name}: pl.Ptr[{_dtype(dtype)}]," for name, dtype in dtypes.items()]),
        dtype=_dtype(spec.dtype),
        result_dtype=_dtype(spec.result_dtype),
        body=_indent([_epilogue_body(spec) if spec.steps else _PLAIN_BODY]),
    )


def _epilogue_body(spec: Spec) -> str:
    epilogue = _Epilogue(spec)
    steps = list(epilogue.statements())
    steps[:0] = [f"pl.set_validshape(t{i}, place.shape)" for i in range(epilogue.scratch_count)]

    # Addresses are in bytes per element of a chunk, until the chunk's size is known.
    tiles, used = [], 0
    rings = [(f"x{i}", x.dtype) for i, x in enumerate(spec.inputs)] + [("out", spec.result_dtype)]
    for i, (name, dtype) in enumerate(rings):
        address = f"base + {used} * count"
        tiles.append(f"{name}_ring = chunks.make_ring(shape, {_dtype(dtype)}, {address}, {2 * i})")
        used += 2 * _ITEM_BYTES[dtype]
    for i in range(epilogue.scratch_count):
        tiles.append(f"t{i} = chunks.make_scratch(shape, base + {used} * count)")
        used += 4
    free = MEMORIES[MemorySpace.Vec].capacity - _LARGEST_TILE // 2 * _LARGEST_TILE * 4
    chunk_rows = next(n for n in (16, 8, 4, 2, 1) if n == 1 or n * _LARGEST_TILE * used <= free)

    tensors = [
        f"x{i}s = gemm.like_output(\n    x{i}, {_dtype(x.dtype)}, tiling, "
        + ", ".join(f"tiling.{field}" for field in _stride_fields(i))
        + "\n)"
        for i, x in enumerate(spec.inputs)
    ]
    return _EPILOGUE_BODY.format(
        tensors="".join(line + "\n" for line in tensors),
        chunk_rows=chunk_rows,
        tiles="\n".join(tiles),
        steps=_indent(steps, levels=3),
    )


class _Epilogue:
    """Gives each value a tile for as long as it is needed. Inputs are read at their first use."""

    def __init__(self, spec: Spec):
        self.spec = spec
        self.scratch_count = 0
        self._tiles = {PRODUCT: "value"}
        self._writable = {PRODUCT}  # an fp32 input stays in its ring, and is only read
        self._free: list[str] = []

    def statements(self) -> Iterator[str]:
        spec, constants = self.spec, itertools.count()
        first = 1 + len(spec.inputs)
        operands = [[x for x in (s.left, s.right) if isinstance(x, int)] for s in spec.steps]
        for i, step in enumerate(spec.steps):
            for number in operands[i]:
                if number not in self._tiles:
                    yield self._read_input(number)
            needed_later = set(itertools.chain(*operands[i + 1 :]))
            for number in reversed(dict.fromkeys(operands[i])):
                if number in self._writable and number not in needed_later:
                    self._free.append(self._tiles[number])
            result = self._allocate(first + i)
            is_constant = isinstance(step.right, float)
            right = f"tiling.c{next(constants)}" if is_constant else self._tiles[int(step.right)]
            yield f"pl.{step.function}({result}, {self._tiles[step.left]}, {right})"
        yield f"chunks.write(out_ring, result, {_dtype(spec.result_dtype)}, place, {result})"

    def _read_input(self, number: int) -> str:
        name, dtype = f"x{number - 1}", self.spec.inputs[number - 1].dtype
        if dtype == "fp32":
            self._tiles[number] = f"{name}_chunk"
            return f"{name}_chunk = chunks.load({name}_ring, {name}s, place)"
        return (
            f"chunks.read({name}_ring, {name}s, {_dtype(dtype)}, place, {self._allocate(number)})"
        )

    def _allocate(self, number: int) -> str:
        if not self._free:
            self._free.append(f"t{self.scratch_count}")
            self.scratch_count += 1
        self._writable.add(number)
        self._tiles[number] = self._free.pop()
        return self._tiles[number]


def _formula(spec: Spec) -> str:
    texts, constants = ["a @ b", *(f"x{i}" for i in range(len(spec.inputs)))], itertools.count()
    for step in spec.steps:
        right = f"c{next(constants)}" if isinstance(step.right, float) else texts[step.right]
        text = f"({texts[step.left]} {_SYMBOLS[step.function]} {right})"
        texts.append(text if len(text) < 90 else "(...)")
    return texts[-1][1:-1] if spec.steps else texts[PRODUCT]


def _stride_fields(index: int) -> list[str]:
    return [f"x{index}_{axis}" for axis in ("outer", "inner", "pitch")]


def _dtype(name: str) -> str:
    return f"pl.DT_{name.upper()}"


def _indent(lines: list[str], levels: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)
