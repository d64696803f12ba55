"""Random vector kernels, with changing valid shapes, aliases, slices, rings, branches and loops."""

import random

import torch
from support import load_module

ROWS, STORES = 16, 40
TILES = ["a", "b", "c", "d"]
SHAPES = ["[rows, cols]"] * 4 + ["[ROWS, WIDTH]", "[rows, WIDTH]", "[5, WIDTH - 3]", "[3, cols]"]

_HEAD = """\
import pypto_ops.language as pl

ROWS, WIDTH, HALF = {rows}, {width}, pl.{half}
Matrices = pl.Tensor[[pl.DYNAMIC, ROWS, WIDTH], pl.DT_FP32]
RINT, NONE = pl.RoundMode.CAST_RINT, pl.RoundMode.CAST_NONE


def ring(shape, dtype=pl.DT_FP32, depth=1):
    return pl.make_tile_group(type=pl.TileType(shape, dtype, valid_shape=[-1, -1]), depth=depth)


@pl.jit()
def kernel(x: Matrices, out: Matrices, rows: pl.DT_INT64, cols: pl.DT_INT64, k: pl.DT_FP32):
    a = ring([ROWS, WIDTH]).current()
    b = ring([ROWS, WIDTH]).current()
    pair = ring([ROWS, WIDTH], depth=2)
    c = pair[0]
    d = pair[1]
    inputs = ring([ROWS, WIDTH], depth=2)
    tmp = ring([ROWS, WIDTH]).current()
    half = ring([ROWS, WIDTH], HALF).current()
    mask = ring([ROWS, 64], pl.DT_UINT8).current()
    weights = ring([1, WIDTH]).current()
    lines = ring([1, ROWS])
    line = lines.current()
    kind = pl.TileType([ROWS, 1], pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
    column = pl.make_tile_group(type=kind, addrs=lines).current()
    with pl.section_vector():
        pl.load(a, x, [0, 0, 0])
        pl.load(b, x, [1, 0, 0])
        pl.load(c, x, [2, 0, 0])
        pl.load(d, x, [3, 0, 0])
        pl.load(weights, x, [0, 1, 0])
        pl.load(line, x, [1, 1, 0])
"""


class _Writer:
    def __init__(self, seed, is_aligned):
        self.starts = ["8", "8 * (cols % 3)"] + ([] if is_aligned else ["3", "cols % 9"])
        self.random = random.Random(seed)
        self.half = self.random.choice(["DT_FP16", "DT_BF16"])
        self.shape = "[ROWS, WIDTH]"  # which most tiles have
        self.stores = 0

    def block(self, length, depth=0):
        return [line for _ in range(length) for line in self.statement(depth)]

    def nested(self, head, depth, extra=()):
        return [head, *(f"    {x}" for x in (*extra, *self.block(4, depth + 1)))]

    def store(self, tile, shape=None, is_repeated=False):
        self.stores += 1
        reshape = [f"pl.set_validshape({tile}, {shape})"] * bool(shape)
        store = f"pl.store(out, {tile}, [{self.stores - 1}, 0, 0])"
        return [*reshape, store, *["pl.system.bar_mte3()"] * is_repeated]

    def reshape(self, shape):
        self.shape = shape
        return [f"pl.set_validshape({tile}, {shape})" for tile in ("a", "b", "pair")]

    def statement(self, depth):
        pick = self.random.choice
        out, x, y = (pick(TILES) for _ in range(3))
        other = pick([y, y, "k", "0.5", "1.0", "2"])
        function = pick(["add", "sub", "mul", "maximum", "minimum"])
        like = f"[{out}.valid_shape[0], {out}.valid_shape[1]]"
        to_half = [f"pl.set_validshape(half, {like})", f"pl.cast(half, {x}, mode=RINT)"]
        from_half = f"pl.cast({out}, half, mode=NONE)"
        match self.random.randrange(21 if depth < 2 else 17):
            case 0 | 1 | 2:
                stores = depth == 0 and self.stores < STORES - 5 and pick([0, 1])
                return [f"pl.{function}({out}, {x}, {other})", *(self.store(out) if stores else [])]
            case 3:
                return [f"pl.{pick(['abs', 'neg', 'relu'])}({out}, {x})"]
            case 4:
                slow = pick(["sqrt", "rsqrt", "recip", "log"])
                return [f"pl.maximum({out}, {x}, 0.25)", f"pl.{slow}({out}, {out})"]
            case 5:
                clamp = f"pl.minimum({out}, {out}, 2.0)"
                steps = [f"pl.sub({out}, {x}, {y})", f"pl.exp({out}, {out})", clamp]
                return pick([steps, [f"pl.div({out}, {x}, 3.0)"]])
            case 6:
                in_half = [f"pl.{function}(half, half, 0.3)"] * (self.half == "DT_FP16")
                return [*to_half, *in_half, from_half]
            case 7:
                axis = pick(
                    [f"row_expand_%s({out}, {x}, column)", f"col_expand_%s({out}, {x}, weights)"]
                )
                return ["pl." + axis % pick(["add", "sub", "max"])]
            case 8:
                return [f"pl.{pick(['row_max', 'row_min'])}(column, {x}, tmp)"]
            case 9:  # sums of such values are exact, in any order
                bound = [f"pl.minimum({out}, {x}, 9.0)", f"pl.maximum({out}, {out}, 1.0)"]
                rounds = [to_half[0], f"pl.cast(half, {out}, mode=RINT)", from_half]
                total = [f"pl.row_sum(column, {out}, tmp)", "pl.mul(line, line, 0.01)"]
                return [*bound, *rounds, *total]
            case 10:
                compare = f"pl.{pick(['lt', 'ge', 'ne'])}(mask, {out}, {other})"
                between = pick([[], [], [f"pl.neg({out}, {x})"], ["pl.neg(line, line)"]])
                return [compare, *between, f"pl.select({out}, mask, {x}, {other}, tmp)"]
            case 11:
                return self.reshape(pick(SHAPES))
            case 12:
                return pick(
                    [[f"pl.set_validshape({out}, {pick(SHAPES)})"], [f"pl.expands({out}, k)"]]
                )
            case 13:
                take = ["tile = inputs.next()", f"pl.set_validshape(tile, {like})"]
                return [*take, "pl.load(tile, x, [2, 0, 0])", f"pl.add({out}, {x}, tile)"]
            case 14:
                return self.store(out, None, depth > 0) if self.stores < STORES - 5 else ["pass"]
            case 15:
                take = ["either = pair.next()", f"pl.set_validshape(either, {self.shape})"]
                return (
                    [*take, f"pl.add(either, either, {x})"]
                    if x in "ab"
                    else [f"pl.move({out}, {x})"]
                )
            case 16:
                start = pick(self.starts)
                view = [f"pl.set_validshape({out}, [ROWS, WIDTH])", f"part = {out}[2:9, {start}:]"]
                return [*view, "pl.mul(part, part, k)", "pl.abs(part, part)"]
            case 17 | 18:
                condition = pick(["rows > 8", "cols % 2 == 0"])
                return self.nested(f"if {condition}:", depth) + self.nested("else:", depth)
            case 19:
                shrinks = self.reshape(f"[pl.max(rows - 3 * i{depth}, 1), cols]")
                self.shape = "[rows, cols]"
                return self.nested(f"for i{depth} in pl.range(3):", depth, shrinks)
        stop = [f"    if i{depth} == cols % 3:", f"        {pick(['break', 'continue'])}"]
        loop = self.nested(f"for i{depth} in pl.range(3):", depth)
        return [*loop, *stop, *(f"    {x}" for x in self.block(2, depth + 1))]


def random_kernel(seed, folder, is_aligned=False):
    """A kernel, and a list of arguments for each of several launches. `out` is second.

    With `is_aligned`, every slice starts where the chip allows.
    """
    writer = _Writer(seed, is_aligned)
    width = writer.random.choice([32, 64, 96, 128, 208, 320])
    body = writer.block(24)
    for tile in writer.random.sample(TILES, 2):
        body += writer.store(tile, writer.random.choice(["[ROWS, WIDTH]", None]))
    body += writer.store("line")
    source = _HEAD.format(rows=ROWS, width=width, half=writer.half)
    source += "".join(f"        {line}\n" for line in body)
    kernel = load_module(folder / f"random_kernel_{seed}.py", source).kernel
    x = torch.randn(4, ROWS, width, generator=torch.Generator().manual_seed(seed))
    sizes = [(ROWS, width), (11, width - 7), (1, 1), (7, min(64, width)), (9, min(66, width))]
    return kernel, [[x, torch.full((STORES, ROWS, width), 7.0), *size, -0.75] for size in sizes]
