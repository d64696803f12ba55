"""Writes a spec as the source of a PyPTO Pro module: a TilingData class and one kernel.

Sizes, strides and constants all travel in the TilingData, so the text depends on none of them.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import textwrap

from pypto_ops.errors import LaunchError
from pypto_ops.frontend.source import parse
from pypto_ops.generate.allocation import Allocation
from pypto_ops.generate.spec import PRODUCT, Spec
from pypto_ops.kernels.common import chunks, functions, handoff
from pypto_ops.kernels.tiling import elementwise, epilogue, gemm

_DTYPES = {"fp32": "pl.DT_FP32", "bf16": "pl.DT_BF16", "fp16": "pl.DT_FP16", "bool": "pl.DT_UINT8"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_LONGEST_TERM = 160

_MODULE = '''\
"""{formula}"""

from dataclasses import dataclass

import pypto_ops.language as pl
{imports}


@dataclass
class Tiling:
{fields}


@pl.jit(tiling_key={key})
def {name}(
{parameters}
    tiling: Tiling,
):
{body}
'''

_CUBE = "cube = set_up_cube(a, b, {dtype}, tiling, TransA, TransB)"

_BARE_PRODUCT = """\
{tensors}
multiply_and_store(y0s, cube, tiling)"""

_PRODUCT_AND_EPILOGUE = """\
{tensors}
product = open_product(pl.DT_FP32, Split)
shape = chunk_shape({chunk_rows}, Split)
{tiles}

first, end = my_tiles(tiling)
for index in pl.range(first, end):
    share = produce(product, cube, tiling, index)
    with pl.section_vector():
        for row in pl.range(0, share.rows, shape[0]):
            place = locate_chunk(share, row, shape)
            value = product_chunk(product, pl.DT_FP32, shape, row, place)
{steps}
        release_ub(product)
close_ub_channel(product)"""

_POINTWISE = """\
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


def kernel_name(spec: Spec) -> str:
    return "fused_matmul" if spec.product else "fused_pointwise"


def write_module(spec: Spec) -> str:
    dtypes = dict.fromkeys("ab", spec.product) if spec.product else {}
    dtypes |= {f"x{i}": x.dtype for i, x in enumerate(spec.inputs)}
    dtypes |= {f"y{i}": y.dtype for i, y in enumerate(spec.outputs)}
    # Huawei's compiler does not see a base class's fields, so the shared ones are written out.
    shared = gemm.GemmTiling if spec.product else elementwise.ElementwiseTiling
    fields = [f"{x.name}: int" for x in dataclasses.fields(shared) if x.name != "strides"]
    fields.append(f'strides: "int[{stride_count(spec)}]"')
    fields += [f"c{i}: float" for i in range(len(spec.constants))]
    body = _body(spec)
    product_key = "GemmKey" if spec.is_bare_product else "EpilogueKey"
    key = product_key if spec.product else "ElementwiseKey"
    return _MODULE.format(
        formula=_formula(spec),
        imports=_imports(spec, f"{key}\n{body}"),
        fields=_indent(fields),
        key=key,
        name=kernel_name(spec),
        parameters=_indent([f"{x}: pl.Ptr[{_DTYPES[dtype]}]," for x, dtype in dtypes.items()]),
        body=_indent([body]),
    )


def _imports(spec: Spec, code: str) -> str:
    """Huawei's compiler takes only a bare name for a helper, and not `module.helper`."""
    names = {x.id for x in ast.walk(parse(code)) if isinstance(x, ast.Name)}
    lines = []
    for module in (
        chunks,
        functions,
        *([handoff, epilogue, gemm] if spec.product else [elementwise]),
    ):
        used = sorted(x for x in names if inspect.getmodule(vars(module).get(x)) is module)
        listed = ", ".join(used)
        if len(listed) > 60:
            listed = f"(\n{_indent(textwrap.wrap(listed, 90))}\n)"
        lines += [f"from {module.__name__} import {listed}"] if used else []
    return "\n".join(lines)


def _body(spec: Spec) -> str:
    tensors = "\n".join(_tensors(spec))
    if spec.is_bare_product:
        return _BARE_PRODUCT.format(tensors=tensors)
    allocation = Allocation(spec)
    if (chunk := allocation.chunk) is None:
        raise LaunchError("this kernel spec has more live values than fit the UB")
    tiles, steps = "\n".join(_tiles(spec, allocation)), _steps(spec, allocation)
    if not spec.product:
        return _POINTWISE.format(tensors=tensors, chunk=chunk, tiles=tiles, steps=_indent(steps, 2))
    return _PRODUCT_AND_EPILOGUE.format(
        tensors=tensors, chunk_rows=chunk // gemm.MAX_TILE, tiles=tiles, steps=_indent(steps, 3)
    )


def _tensors(spec: Spec) -> list[str]:
    lines = [_CUBE.format(dtype=_DTYPES[spec.product])] if spec.product else []
    for i, x in enumerate(spec.inputs):
        number = i + 2 if spec.product else i
        lines.append(f"x{i}s = input_tensor(x{i}, {_DTYPES[x.dtype]}, tiling, {number})")
    for i, y in enumerate(spec.outputs):
        lines.append(f"y{i}s = output_tensor(y{i}, {_DTYPES[y.dtype]}, tiling)")
    return lines


def _tiles(spec: Spec, allocation: Allocation) -> list[str]:
    lines = []
    for buffer in allocation.buffers:
        name, dtype = buffer.name, _DTYPES[buffer.dtype]
        if buffer.slots == 2:
            lines.append(f"{name}_ring = make_ring(shape, {dtype})")
        else:
            lines.append(f"{name} = pl.make_tile(pl.TileType(shape=shape, dtype={dtype}))")
    return lines


def _steps(spec: Spec, allocation: Allocation) -> list[str]:
    """Transfers come first and last, so that the vector ops are one unbroken run."""
    inputs, outputs = range(len(spec.inputs)), range(len(spec.outputs))
    return [
        *(f"x{i}_chunk = load(x{i}_ring, x{i}s, place)" for i in inputs),
        *(f"y{i}_chunk = take(y{i}_ring, place)" for i in outputs),
        *(f"pl.set_validshape({b.name}, place.shape)" for b in allocation.buffers if b.slots == 1),
        *allocation.statements,
        *(f"pl.store(y{i}s, y{i}_chunk, place.offsets)" for i in outputs),
    ]


def _formula(spec: Spec) -> str:
    """For people. A value that is used more than once is named, and one that runs long is cut."""
    uses = [name for step in spec.steps for name in step.operands]
    uses += [output.value for output in spec.outputs]
    texts, parts = {PRODUCT: "(a @ b)"}, []

    def bare(name: str) -> str:
        text = texts.get(name, name)
        return text[1:-1] if text.startswith("(") else text

    for i, (function, operands) in enumerate(spec.steps):
        if function in _SYMBOLS:
            text = "(" + f" {_SYMBOLS[function]} ".join(texts.get(x, x) for x in operands) + ")"
        else:
            text = f"{function}({', '.join(map(bare, operands))})"
        texts[f"v{i}"] = text if len(text) <= _LONGEST_TERM else "..."
        if uses.count(f"v{i}") > 1:
            parts.append(f"v{i} = {bare(f'v{i}')}")
            del texts[f"v{i}"]
    return "; ".join(parts + [f"y{i} = {bare(y.value)}" for i, y in enumerate(spec.outputs)])


def stride_count(spec: Spec) -> int:
    return 3 * (2 + len(spec.inputs)) if spec.product else 2 * len(spec.inputs)


def _indent(lines: list[str], levels: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)
