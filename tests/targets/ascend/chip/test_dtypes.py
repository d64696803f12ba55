"""Each vector tile op in each dtype that the Ascend target accepts for it."""

import pytest
import torch
from support import load_module

import pypto_ops
from pypto_ops.ir.dtypes import FLOATS, INTEGERS
from pypto_ops.runtime.torch_dtypes import TO_TORCH

pytestmark = pytest.mark.slow

UNARY = ("abs", "neg", "relu", "exp", "log", "sqrt", "rsqrt", "recip", "transpose")
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "and_", "or_", "shl", "shr")
REDUCTIONS = ("sum", "maximum", "minimum")
CALLS = [
    *(f"pl.{name}(t, a)" for name in UNARY),
    *(f"pl.{name}(t, a, {second})" for name in BINARY for second in ("b", 3)),
    *(f"pl.lt(mask, a, {x}); pl.select(t, mask, a, {x}, scratch)" for x in ("b", 3)),
    *(f"pl.{name}(row, a, scratch, dim=1); pl.expand_sub(t, b, row, dim=1)" for name in REDUCTIONS),
    *(f"pl.{name}(col, a, scratch, dim=0); pl.expand_sub(t, b, col, dim=0)" for name in REDUCTIONS),
    *(
        f"pl.expands({line}, 3); pl.expand_{name}(t, a, {line}, dim={dim})"
        for name in ("mul", "div", "max", "min")
        for dim, line in enumerate(("col", "row"))
    ),
    "pl.xor(t, a, b, scratch)",
    "pl.expands(t, 3)",
    "pl.expands(t, 1); pl.axpy(t, a, 3)",
]
MODULE = """
import pypto_ops.language as pl
from catalog.examples import loaded, one

T = pl.{dtype}

@pl.jit
def kernel(x: pl.Tensor[[64, 32], T], out: pl.Tensor[[32, 32], T], chosen: pl.DT_INT32):
    with pl.section_vector():
        a = loaded(one([32, 32], T, 0, 0), x, [32, 32], [0, 0])
        b = loaded(one([32, 32], T, 0x2000, 1), x, [32, 32], [32, 0])
        t, scratch = one([32, 32], T, 0x4000, 2), one([32, 32], T, 0x6000, 3)
        row, col = one([1, 32], T, 0x8000, 4), one([32, 1], T, 0x9000, 5, layout=pl.DN)
        mask = one([32, 32], pl.DT_UINT8, 0xA000, 6)
{calls}
        pl.store(out, t, [0, 0])
"""


def kernel_of(path, dtype, calls):
    lines = (f"        if chosen == {i}: {call}" for i, call in enumerate(calls))
    return load_module(path, MODULE.format(dtype=dtype, calls="\n".join(lines))).kernel


def is_accepted(path, dtype, call, args):
    try:
        pypto_ops.emit(kernel_of(path, dtype, [call]), *args, 0, target="ascend")
    except pypto_ops.CompileError:
        return False
    return True


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_what_is_accepted_matches_sim(chip, tmp_path, dtype):
    x = torch.randint(1, 7, (64, 32), generator=torch.Generator().manual_seed(0))
    args = x.to(TO_TORCH[dtype]), torch.zeros(32, 32).to(TO_TORCH[dtype])
    calls = [c for i, c in enumerate(CALLS) if is_accepted(tmp_path / f"k{i}.py", dtype, c, args)]
    kernel = kernel_of(tmp_path / "accepted.py", dtype, calls)
    failures = {}
    for chosen, call in enumerate(calls):
        try:
            kernel(*args, chosen)
        except AssertionError as error:
            failures[call] = str(error)
    assert calls and failures == {}
