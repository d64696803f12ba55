"""Makes one kernel of many snippets of `vf` code, so that they share a compilation.

A snippet has its own 1024 bytes of input at `x`, and 512 bytes of output at `out`. It can use `T`,
the dtype, and `N`, its number of lanes; `a`, `b` and `c`, the first three registers of `x`; and `m`
and `k`, two masks of random bits. `r` starts as `c`. If it assigns to the registers `r` and `s`, or
to the masks `p` and `q`, then they are stored, 256 bytes apart and in the order of assignment.
"""

import re

import numpy as np
import torch
from support import load_module

from pypto_ops.ir.dtypes import size_of
from pypto_ops.runtime.torch_dtypes import TO_TORCH

POISON = 0x6B
BITS = np.random.default_rng(1).random((2, 256)) < 0.7

_OPERANDS = {
    "a": "a = vf.load_align(x, 0)",
    "b": "b = vf.load_align(x, N)",
    "c": "c = vf.load_align(x, 2 * N)",
    "m": "m = vf.create_mask(); m = vf.load_align(bits)",
    "k": "k = vf.create_mask(); k = vf.load_align(bits + 32)",
    "r": "r = vf.load_align(x, 2 * N)",
}
_FUNCTION = """
@pl.vector_function
def snippet{i}(xs, bits, outs):
    x, out = xs + {i} * 4 * N, outs + {i} * 2 * N
    {body}
"""
_MODULE = """
import pypto_ops.language as pl
from pypto_ops.language.registers import *
from support import tile

T, N = pl.{dtype}, {lanes}
{functions}
@pl.jit
def kernel(
    x: pl.Tensor[[{count}, 4 * N], T],
    bits: pl.Tensor[[1, 64], pl.DT_UINT8],
    out: pl.Tensor[[{count}, 2 * N], T],
):
    with pl.section_vector():
        xs, outs = tile(0, [{count}, 4 * N], T, addr=64), tile(1, [{count}, 2 * N], T, addr=0x28000)
        masks = tile(2, [1, 64], pl.DT_UINT8, addr=0)
        pl.load(xs, x, [0, 0])
        pl.load(masks, bits, [0, 0])
        pl.load(outs, out, [0, 0])
        {calls}
        pl.store(out, outs, [0, 0])
"""


def _body(snippet):
    lines = [line for name, line in _OPERANDS.items() if re.search(rf"\b{name}\b", snippet)]
    lines += snippet.splitlines()
    assigned = " ".join(re.findall(r"\b[rspq](?:, [rspq])? =", snippet))
    for position, name in enumerate(dict.fromkeys(re.findall(r"\w", assigned))):
        mask = ", vf.create_mask(dtype=pl.DT_UINT8)" * (name in "rs")
        lines.append(f"vf.store_align(out + {position} * N, {name}{mask})")
    return "\n    ".join(lines)


def kernel_of(directory, dtype, snippets):
    source = _MODULE.format(
        dtype=dtype,
        lanes=256 // size_of(dtype),
        count=len(snippets),
        functions="".join(_FUNCTION.format(i=i, body=_body(x)) for i, x in enumerate(snippets)),
        calls="; ".join(f"snippet{i}(xs, masks, outs)" for i in range(len(snippets))),
    )
    return load_module(directory / "snippets.py", source).kernel


def run(directory, dtype, snippets, inputs):
    """Both `inputs` and the result have a row of bytes for each snippet."""
    x = torch.from_numpy(np.stack(inputs)).view(TO_TORCH[dtype])
    bits = torch.from_numpy(np.packbits(BITS, bitorder="little"))[None]
    out = torch.full((len(snippets), 512), POISON, dtype=torch.uint8)
    kernel_of(directory, dtype, snippets)(x, bits, out.view(x.dtype))
    return out.numpy()


def to_bytes(values, dtype):
    """Floats are rounded to `dtype`, and integers keep their own."""
    if values.dtype.kind == "f":
        return torch.from_numpy(values.copy()).to(TO_TORCH[dtype]).view(torch.uint8).numpy()
    return np.ascontiguousarray(values).view(np.uint8)


def from_bytes(data, dtype):
    """Floats come as float64."""
    values = torch.from_numpy(data.copy()).view(TO_TORCH[dtype])
    return (values.double() if dtype.is_float() else values).numpy()
