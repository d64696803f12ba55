"""Seeded kernels that abuse slices, slots, valid shapes and jumps. Triton must do as `sim` does."""

import random

import pytest
import torch
from support import load_module

import pypto_ops

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))]
KERNEL = """\
import pypto_ops.language as pl

@pl.jit()
def kernel(
    x: pl.Tensor[[32, 64], pl.DT_FP32],
    picks: pl.Tensor[[4], pl.DT_INT64],
    out: pl.Tensor[[2, 6, 6, 24], pl.DT_FP32],
    given: pl.DT_INT64,
):
    kind = pl.TileType([6, 24], pl.DT_FP32)
    ring = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1, 2])
    a = pl.make_tile(kind, addr=0x1000)
    same = pl.make_tile(kind, addr=0x1000)
    b = pl.make_tile(kind, addr=0x2000)
    scratch = pl.make_tile(kind, addr=0x3000)
    small = pl.make_tile(pl.TileType([3, 8], pl.DT_FP32), addr=0x4000)
    column = pl.make_tile(pl.TileType([8, 1], pl.DT_FP32, layout=pl.DN), addr=0x5000)
    with pl.section_vector():
        block, read, count = pl.get_block_idx(), picks[pl.get_block_idx()], 0
        for slot in pl.range(3):
            pl.load(ring[slot], x, [slot, 8])
        pl.load(a, x, [7, 0])
        pl.load(b, x, [13, 16])
        pl.expands(small, 7)
        pl.expands(column, 3)
{body}
        pl.set_validshape(ring, [6, 24])
        pl.set_validshape(a, [6, 24])
        pl.set_validshape(b, [6, 24])
        for slot in pl.range(3):
            pl.store(out, ring[slot], [block, slot, 0, 0])
        pl.store(out, a, [block, 3, 0, 0])
        pl.store(out, b, [block, 4, 0, 0])
"""


class Writer:
    def __init__(self, seed):
        self.rng, self.counters = random.Random(seed), []

    def below(self, limit):
        """Known at compile time, at launch, or only as the kernel runs."""
        name = self.rng.choice([None, None, "given", "block", "read", "count", *self.counters])
        offset = self.rng.randrange(limit)
        return f"({name} + {offset}) % {limit}" if name else str(offset)

    def tile(self):
        slots = [f"ring[{self.below(3)}]", "ring.next()", "ring.current()"]
        return self.rng.choice(["a", "same", "b", *slots])

    def op(self):
        t, u, v, n = self.tile(), self.tile(), self.tile(), self.below
        return self.rng.choice(
            [
                f"pl.{self.rng.choice(['add', 'sub', 'maximum'])}({t}, {u}, {v})",
                f"pl.add({t}, {u}, {n(9)})",
                f"pl.load({t}, x, [{n(20)}, {n(30)}])",
                f"pl.store(out, {t}, [block, 5, 0, 0])",
                f"pl.store(x, {t}, [16 * block, 0])" if self.rng.random() < 0.2 else "count += 2",
                f"pl.set_validshape({t}, [{n(6)} + 1, {n(24)} + 1])",
                f"pl.set_validshape({t}, [read % 7, 8 * given])",
                f"pl.move({t}, {u})",
                f"pl.move(small, {t}, [{n(4)}, 8 * ({n(3)})]); pl.move({u}, small, [{n(4)}, 8])",
                f"part = {t}[{n(4)} : 5, 8 * ({n(2)}) : 20]; pl.neg(part, part)",
                f"pl.maximum(column, {t}, scratch, dim=0); pl.expand_sub({u}, {v}, column)",
                f"{self.rng.choice('ab')}[{n(6)}, {n(24)}] = a[{n(6)}, {n(24)}] + 1",
                "count += 1",
            ]
        )

    def block(self, depth):
        lines = []
        for _ in range(self.rng.randint(1, 6 - 2 * depth)):
            kind = self.rng.choice(["op", "op", "op", "if", "for"]) if depth < 2 else "op"
            if kind == "op":
                lines.append(self.op())
            elif kind == "if":
                lines += [f"if {self.below(3)} > 0:", *self.block(depth + 1)]
                jumps = ["    break", "    continue"] * bool(self.counters)
                jump = self.rng.choice([None, *jumps])
                lines += [jump] if jump else ["else:", *self.block(depth + 1)]
            else:
                header = f"for i{depth} in pl.range({self.below(2)}, {self.below(4)} + 1):"
                self.counters.append(f"i{depth}")
                lines += [header, *self.block(depth + 1)]
                self.counters.pop()
        return ["    " + line for line in lines]


def random_kernel(seed, directory):
    writer = Writer(seed)
    body = "\n".join("    " + line for _ in range(2) for line in writer.block(0))
    source = KERNEL.format(body=body)
    return load_module(directory / "random_kernel.py", source).kernel, source


@pytest.mark.parametrize("seed", SEEDS)
def test_triton_does_as_sim_does(seed, tmp_path, on_triton):
    kernel, source = random_kernel(seed, tmp_path)
    # Blocks that write to x would race.
    blocks = 1 if "pl.store(x" in source else 2
    for given in range(4):
        args = torch.randint(-99, 99, (32, 64)).float(), torch.randint(0, 9, (4,))
        args = *args, torch.zeros(2, 6, 6, 24)
        expected = [x.to("cpu", copy=True) for x in args]
        with torch.device("cpu"), pypto_ops.target("sim"), pypto_ops.findings("off"):
            kernel[None, blocks](*expected, given)
        kernel[None, blocks](*args, given)
        assert all(torch.equal(x.cpu(), y) for x, y in zip(args, expected, strict=True)), source


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_they_compile_for_a_gpu(seed, tmp_path, gpu):
    """The compiler is stricter than the interpreter about types and scopes."""
    kernel, _ = random_kernel(seed, tmp_path)
    for given in (0, 2):
        kernel[None, 1](torch.empty(32, 64), torch.zeros(4).long(), torch.empty(2, 6, 6, 24), given)
    assert len(gpu.launches) == 2
