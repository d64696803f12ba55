"""Seeded random kernels, on which `sim`, `cpu` and PyTorch must agree exactly."""

import random
from dataclasses import dataclass

import pytest
import torch
from support import load_module, poisoned

import pypto_ops
import pypto_ops.language as pl

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
DTYPES = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
}

CHAIN = """\
import pypto_ops.language as pl

Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_{dtype}]

@pl.jit()
def kernel(x: Matrix, y: Matrix, out: Matrix):
    kind = pl.TileType([{rows}, {cols}], pl.DT_{dtype})
    ring = pl.make_tile_group(type=kind, addrs=0, mutex_ids={ids})
    alias = pl.make_tile_group(type=kind, addrs=0, mutex_ids={ids})
    second = pl.make_tile_group(type=kind, addrs=0x20000, mutex_ids=[9])
    with pl.section_vector():
        for row in pl.range({rows} * pl.get_block_idx(), x.shape[0], {rows} * pl.get_block_num()):
            for col in pl.range(0, x.shape[1], {cols}):
                a, same, b = ring.next(), alias.next(), second.next()
                shape = [min({rows}, x.shape[0] - row), min({cols}, x.shape[1] - col)]
                pl.set_validshape(a, shape)
                pl.set_validshape(same, shape)
                pl.set_validshape(b, shape)
                pl.load(a, x, [row, col])
                pl.load(b, y, [row, col])
                pl.add(a, a, b)
{steps}
                pl.store(out, {result}, [row, col])
"""

PRODUCT = """\
import pypto_ops.language as pl

S, Matrix = pl.MemorySpace, pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_{dtype}]

def ring(space, shape, address, ids, dtype=pl.DT_{dtype}, layout=None, compact=1):
    kind = pl.TileType(shape, dtype, space, layout=layout, compact=compact)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=ids)

def take(ring, rows, cols):
    pl.set_validshape(ring, [rows, cols])
    return ring.next()

@pl.jit()
def kernel(x: Matrix, y: Matrix, out: pl.Tensor[[{m}, {n}], pl.DT_FP32]):
    xs = ring(S.Mat, [{tm}, {tk}], 0, [0, 1], layout=pl.{layout_x}, compact={compact_x})
    ys = ring(S.Mat, [{tk}, {tn}], 0x20000, [2], layout=pl.{layout_y}, compact={compact_y})
    lefts, rights = ring(S.Left, [{tm}, {tk}], 0, [3, 4]), ring(S.Right, [{tk}, {tn}], 0, [5])
    accumulators = ring(S.Acc, [{tm}, {tn}], 0, {acc_ids}, pl.DT_FP32)
    with pl.section_cube():
        for i in pl.range({tm} * pl.get_block_idx(), {m}, {tm} * pl.get_block_num()):
            for j in pl.range(0, {n}, {tn}):
                rows, cols = min({tm}, {m} - i), min({tn}, {n} - j)
                sums = take(accumulators, rows, cols)
                for step in pl.range({steps}):
                    k = {tk} * ({k_order})
                    depth = min({tk}, {k} - k)
                    a, b = take(xs, rows, depth), take(ys, depth, cols)
                    left, right = take(lefts, rows, depth), take(rights, depth, cols)
                    pl.load(a, x, {at_x})
                    pl.load(b, y, {at_y})
                    pl.move(left, a)
                    pl.move(right, b)
                    if step == 0:
                        pl.matmul(sums, left, right)
                    else:
                        earlier = sums
                        sums = take(accumulators, rows, cols)
                        pl.matmul_acc(sums, earlier, left, right)
                pl.store(out, sums, [i, j])
"""


def check(path, source, x, y, expected, rng):
    kernel, blocks = load_module(path / "random_kernel.py", source).kernel, rng.randint(1, 4)
    for target in ("cpu", "cpu", "cpu", "sim"):  # the last on `cpu` plays a recording
        out = poisoned(*expected.shape, dtype=expected.dtype)
        with pypto_ops.target(target), pypto_ops.findings("raise"):
            kernel[None, blocks](x.clone(), y.clone(), out)
        assert torch.equal(out, expected), f"{target}\n{source}"


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_vector_ops(seed, tmp_path):
    rng = random.Random(seed)
    dtype = rng.choice(list(DTYPES))
    x, y = (2 * torch.randn(2, rng.randint(1, 50), rng.randint(1, 300))).to(DTYPES[dtype])
    values = {"a": x + y, "b": y}
    steps = []
    for _ in range(rng.randint(1, 7)):
        name = rng.choice(["add", "sub", "mul", "maximum", "minimum"])
        out, left = rng.choices(["a", "same", "b"], k=2)
        right = rng.choice(["a", "same", "b", 2])
        steps.append(f"{' ' * 16}pl.{name}({out}, {left}, {right})")
        tile = {"same": "a"}
        second = values.get(tile.get(right, right), torch.tensor(2, dtype=x.dtype))
        values[tile.get(out, out)] = getattr(torch, name)(values[tile.get(left, left)], second)
    result = rng.choice(["a", "b"])
    shape = {"rows": rng.randint(1, 20), "cols": 16 * rng.randint(1, 9)}
    ids = list(range(rng.randint(1, 3)))
    source = CHAIN.format(dtype=dtype, ids=ids, steps="\n".join(steps), result=result, **shape)
    check(tmp_path, source, x, y, values[result], rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_tiled_products(seed, tmp_path):
    rng = random.Random(seed)
    dtype = rng.choice(["FP32", "FP16", "BF16"])
    sizes = {name: rng.randint(1, 150) for name in "mnk"}
    sizes |= {name: 16 * rng.randint(1, 5) for name in ("tm", "tn", "tk")}
    steps = -(-sizes["k"] // sizes["tk"])
    x, y = (torch.randint(-8, 8, (sizes[a], sizes[b])).to(DTYPES[dtype]) for a, b in ("mk", "kn"))
    expected = (x.double() @ y.double()).float()
    choices = {
        "k_order": rng.choice(["step", f"{steps - 1} - step"]),
        "acc_ids": rng.choice([[6], [6, 7]]),
    }
    stored = []
    for name, tensor, (row, col) in (("x", x, "ik"), ("y", y, "kj")):
        transposed = rng.random() < 0.5
        stored.append(tensor.t().contiguous() if transposed else tensor)
        choices[f"at_{name}"] = f"[{col}, {row}], order=[1, 0]" if transposed else f"[{row}, {col}]"
        choices[f"layout_{name}"] = "ZN" if transposed else "NZ"
        choices[f"compact_{name}"] = rng.randint(0, 1)
    source = PRODUCT.format(dtype=dtype, steps=steps, **sizes, **choices)
    check(tmp_path, source, *stored, expected, rng)


# `cpu` puts writes off and `sim` does not. Scripts that abuse overlapping tiles must not show it.

STEPS = 60


@dataclass
class Script:
    words: "int[360]"


def overlapping(space, compact, mutex):
    kind = pl.TileType([32, 32], pl.DT_FP32, space, compact=compact)
    return pl.make_tile_group(type=kind, addrs=[0, 0x800, 0x1000], mutex_ids=[mutex] * 3)


@pl.jit()
def interpret(
    x: pl.Tensor[[64, 96], pl.DT_FP32], out: pl.Tensor[[STEPS, 32, 32], pl.DT_FP32], script: Script
):
    mats, sums = overlapping(pl.MemorySpace.Mat, 1, 0), overlapping(pl.MemorySpace.Acc, 1, 3)
    lefts, rights = overlapping(pl.MemorySpace.Left, 0, 1), overlapping(pl.MemorySpace.Right, 1, 2)
    with pl.section_cube():
        for slot in pl.range(3):
            pl.load(mats[slot], x, [0, 32 * slot])
            pl.move(lefts[slot], mats[slot])
            pl.move(rights[slot], mats[slot])
            pl.matmul(sums[slot], lefts[slot], rights[slot])
        for step in pl.range(STEPS):
            w, at = script.words, 6 * step
            kind, a, b, c = w[at], w[at + 1], w[at + 2], w[at + 3]
            shape = [w[at + 4], w[at + 5]]
            if kind == 0:
                pl.set_validshape(mats[a], shape)
                pl.load(mats[a], x, [16 * b, 32 * c])
            elif kind == 1:
                pl.set_validshape(lefts[a], shape)
                pl.move(lefts[a], mats[b])
            elif kind == 2:
                pl.set_validshape(rights[a], shape)
                pl.move(rights[a], mats[b])
            elif kind == 3:
                pl.matmul(sums[a], lefts[b], rights[c])
            elif kind == 4:
                pl.matmul_acc(sums[a], sums[a], lefts[b], rights[c])
            else:
                pl.set_validshape(sums[a], shape)
                pl.store(out, sums[a], [step, 0, 0])


def test_deferring_writes_changes_nothing():
    x = torch.randint(-4, 5, (64, 96)).float()
    for seed in range(300):
        rng = random.Random(seed)
        words = []
        for _ in range(STEPS):
            words += [
                rng.randrange(6),
                *rng.choices(range(3), k=3),
                *rng.choices([16, 32, 32], k=2),
            ]
        outs = [torch.zeros(STEPS, 32, 32) for _ in range(2)]
        for target, out in zip(("cpu", "sim"), outs, strict=True):
            with pypto_ops.target(target), pypto_ops.findings("off"):
                interpret(x, out, Script(words))
        assert torch.equal(*outs), seed
        with pypto_ops.target("cpu"):
            interpret(torch.randn_like(x), torch.zeros_like(out), Script(words))  # is recorded
            interpret(x, out.zero_(), Script(words))
        assert torch.equal(*outs), seed
