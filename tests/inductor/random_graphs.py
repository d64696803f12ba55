"""Writes a small random function from a seed: the backend's patterns, and near misses of them.

Every value in the function is [B, H, S, D], so any block can follow any other. From seed
`LAYER_SEEDS` on, the function starts with each of `layer_blocks.py` in turn.
"""

import math
import random
import re
from dataclasses import dataclass

import torch
from inductor import layer_blocks
from torch.autograd import forward_ad
from torch.nn import functional as F

# Each block reads {x}, {y} and {z}, and leaves its result in r. A tuple offers a choice of lines.
SCORES = (
    *("s = s * 0.25", "s = s / math.sqrt(s.size(-1))", "s = 0.3 * s", "s = s * -0.5"),
    *("s = s / math.sqrt(x0.size(-1))", "s = s * heat", "s = s * scalar", "s /= 3"),
    *("s = s + bias", "s = bias + s", "s += bias", "s = s + position", "s = s + position"),
    *("s = s + padding", "s = s + bias[0]", "s = s - bias", "s = s + hidden", "s = s.to(wide)"),
    *("s = s.masked_fill(hidden, -math.inf)", "s = torch.where(hidden, -math.inf, s)"),
    *("s = s.masked_fill(~causal(s), -math.inf)", "s = s + causal(s).to(s.dtype).log()"),
    *("s = s + torch.full_like(bias, -math.inf).triu(1)", "s = s.masked_fill(hidden, -1e9)"),
    *("s = s.masked_fill_(hidden[0], -math.inf)", "s = s.tanh()", "", ""),
)
WRITTEN_OUT = [
    ("s = {x} @ {y}.mT", "s = torch.matmul({x}, {y}.transpose(-2, -1))"),
    SCORES,
    SCORES,
    (*[""] * 8, "{y}.mul_(2)", "kept.append(s)"),
    (*["p = s.softmax(-1)"] * 4, "p = F.softmax(s, 3, dtype=wide)", "p = s.softmax(-2)"),
    (*[""] * 6, "p = F.dropout(p, 0.5, False)", "kept.append(p)"),
    "r = p.to({z}.dtype) @ {z}",
    (*[""] * 9, "bias.mul_(0.5)"),
]
SDPA = [
    (
        "r = sdpa({x}, {y}, {z})",
        "r = sdpa({x}, {y}, {z}, is_causal=True)",
        "r = sdpa({x}, {y}, {z}, ~hidden)",
        "r = sdpa({x}, {y}, {z}, causal(hidden))",
        "r = sdpa({x}, {y}, {z}, bias, scale=0.3)",
        "r = sdpa({x}, {y}, {z}, padding)",
        "r = sdpa({x} * heat, {y}, {z}, scale=heat + 0.125)",
        "r = sdpa({x}, {y}[:, :1], {z}[:, :1], enable_gqa=True)",
        "r = sdpa({x}, {y}[:1], {z}[:1])",
        "r = sdpa({x}[0], {y}[0], {z}[0], bias).expand_as({x})",
    )
]
POINTWISE = (
    *("r = r + {y}", "r = {y} - r", "r = r * {y}", "r = r + row", "r = r * 0", "r = r * heat"),
    *("r = r.relu()", "r = F.gelu(r)", "r = F.silu(r)", "r = F.gelu(r, approximate='tanh')"),
    *("r = r.tanh() + 1", "r = r.sigmoid()", "r = r.clamp(-1, 2)", "r = r**2", "r = r.to(wide)"),
    *("r = torch.where(fixed > 0, r, 0.5)", "r = r + fixed.half().to(fixed.dtype) - fixed"),
    *("r = r * torch.ones_like(r)", "r = r.add(row, alpha=0)", "r = r * scalar", "", "", ""),
)
PRODUCT = [
    (
        *("r = {x} @ weight", "r = F.linear({x}, weight, row)", "r = F.linear({x}, weight)"),
        "r = {x} @ ({y}.mT @ {z}) / 8",
        "r = torch.addmm(row, {x}.flatten(0, 2), weight, alpha=0.5, beta=2).view({x}.shape)",
        "r = torch.addmm(row, {x}.flatten(0, 2), weight, beta=0).view({x}.shape)",
        "r = torch.addmm(row[1:], {x}.flatten(0, 2), weight, beta=0).view({x}.shape)",
        "r = torch.addmm(row, {x}[0, 0, :1], weight, beta=0).expand_as({x})",
        "r = torch.baddbmm({y}[0], {x}[0], weight.expand({x}.size(1), -1, -1)).expand_as({x})",
    ),
    POINTWISE,
]
NORM = [
    (
        *("r = F.layer_norm({x}, row.shape, row, row)", "r = F.layer_norm({x}, row.shape)"),
        *("r = F.rms_norm({x}, row.shape, row, 1e-5)", "r = F.layer_norm({x}, {x}.shape[-2:])"),
        "r = row * ({x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1e-5))",
        "r = {y} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 0.1)",
        "t = {x}.to(wide)\nr = (t * (t.square().mean(-1, True) + heat).rsqrt()).to({x}.dtype)",
        *("r = {x}.softmax(-1)", "r = {x}.softmax(2)", "r = {x}.softmax(-1, dtype=wide)"),
    )
]
ROWS = [
    "r = {x}",
    POINTWISE,
    (
        *("t = r.sum(-1, keepdim=True)", "t = r.mean(3, True)", "t = r.amax(-1, True)"),
        *("t = r.amin(-1)[..., None]", "t = r.sum(-1, dtype=wide).unsqueeze(3)"),
        *("t = r.mean(-2, True)", "t = r.sum((-1, -2), True)", "t = {y}[..., :1]"),
    ),
    ("t = t.tanh()", "t = t.abs() + scalar", "t = t * {z}[..., 1:2]", "kept.append(t)", "", ""),
    ("r = r - t", "r = t * {y}", "r = r / (t * t + 1)", "r = t.expand_as(r) + row", "r = t - r"),
    POINTWISE,
]
CHAIN = ["r = {x}", POINTWISE, POINTWISE]
VIEW = [
    (
        *("r = {x}.mT.contiguous().mT", "r = {x}.contiguous()", "r = {x}.clone()"),
        *("r = {x}.flatten(1, 2).view({x}.shape)", "r = {x}[:, :1].expand_as({x})"),
        *("r = {x}.transpose(1, 2).contiguous().transpose(1, 2)", "r = {x}.flip(2)"),
    )
]
WRITE = [
    (
        *("r = {x}.mul_(2)", "r = {x}.add_(row)", "r = {x}.clone()\n{x}.add_(1)"),
        "r = {x}.clone()\n{x}.copy_({y})\n{y}.copy_(r)",
        "r = {x}\nr[:, :, 1:] = r[:, :, :-1].clone()",
        "r = {x} @ weight\nr[:, :, 1:] = r[:, :, :-1].clone()",
        "r = {x}.clone()\n{x}.mul_(2)\nr = r @ weight",
        "{y}.copy_({x})\nr = {x}.neg_()",
        "r = {x} * row\n{x}[:, 0].zero_()",
    )
]
BLOCKS = [*[WRITTEN_OUT] * 5, *[SDPA] * 2, *[PRODUCT] * 3, *[NORM] * 2, CHAIN, VIEW, *[WRITE] * 2]
BLOCKS += [ROWS] * 3
ENDINGS = (
    *["kept.append({x})"] * 3,
    "kept.append({x}.transpose(1, 2))",
    "kept += [{x}.clone(), {x}.clone()]",
    "kept.append({x}.transpose(1, 2).flatten(2))",
    "kept.append({x}.transpose(1, 2).contiguous().mul_(2))",
    "t = {x}.transpose(1, 2)\nkept += [t, t.contiguous().mul_(2)]",
)
NAMES = ["x0", "x1", "x2", "fixed", "weight", "row", "bias", "position", "padding", "hidden"]
NAMES += ["scalar", "heat", *layer_blocks.NAMES]
LEAVES = ["x0", "x2", "weight", "bias", *layer_blocks.WEIGHTS]
LAYER_SEEDS = 100_000
DERIVATIVES = (*[None] * 7, *["backward"] * 3, "second", "tangent inside", "tangent outside")


@dataclass(frozen=True)
class Graph:
    seed: int
    source: str
    names: list[str]  # of the arguments
    dtype: torch.dtype
    autocast: bool
    dynamic: bool
    derivative: str | None
    shape: tuple[int, int, int, int]
    layouts: dict[str, str]

    @property
    def writes_in_place(self):
        return bool(
            re.search(r"\w_\(|\] \+?= |length \+=|accumulate|exchange|store_kv", self.source)
        )

    def function(self, wide=torch.float32):
        scope = {"torch": torch, "F": F, "math": math, "forward_ad": forward_ad, "wide": wide}
        scope |= {"sdpa": F.scaled_dot_product_attention, "causal": causal, "__name__": __name__}
        scope |= layer_blocks.SCOPE
        exec(self.source, scope)
        return scope["function"]

    def values(self, draw, is_finite):
        """The arguments, contiguous and on the CPU. Dynamic sizes change from draw to draw."""
        generator = torch.Generator().manual_seed(self.seed * 100 + draw)
        rng = random.Random(self.seed * 100 + draw)
        b, h, s, d = self.shape
        s += 2 * (draw % 2) * self.dynamic

        def randn(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(self.dtype)

        hidden = randn(s, s) > 0.5
        hidden[:, 0], hidden[:, -1] = False, True
        values = {name: randn(b, h, s, d) for name in NAMES[:4]}
        values |= {
            "weight": randn(d, d, scale=d**-0.5),
            "row": randn(d),
            "bias": randn(s, s),
            "position": 300 + 0.37 * torch.arange(s),  # fp32, and too fine for 16 bits
            "padding": (randn(b, 1, 1, s) > 1).to(self.dtype) * -1e4,
            "hidden": hidden,
            "scalar": randn().abs() + 0.5,
            "heat": 0.25 * (1 + draw % 3),
        }
        values |= layer_blocks.values((b, h, s, d), draw, randn, generator)
        finite = ("heat", "scalar", "position", *layer_blocks.INDICES)
        used = [name for name in self.names if name not in finite]
        for name in [] if is_finite else rng.sample(used, min(len(used), rng.randint(1, 2))):
            _spoil(name, values[name], rng)
        return [values[name] for name in self.names]


def causal(like):
    return torch.ones(like.shape[-2:], dtype=torch.bool, device=like.device).tril()


def _spoil(name, tensor, rng):
    if name == "hidden":
        tensor[rng.randrange(len(tensor))] = True
    elif name == "bias" and rng.random() < 0.7:
        tensor[rng.randrange(len(tensor))] = -math.inf
    else:
        index = [rng.choice([size - 1, rng.randrange(size)]) for size in tensor.shape]
        tensor[tuple(index)] = rng.choice([math.nan, math.inf, -math.inf])


def lay_out(tensor, layout):
    if layout == "heads inside":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    if layout == "sliced":
        return torch.cat([tensor, tensor], -1)[..., tensor.size(-1) :]
    return torch._neg_view(-tensor) if layout == "negated" else tensor.clone()


def _layer_block(seed, number, rng):
    blocks = layer_blocks.BLOCKS
    return rng.choice(blocks * 3 + BLOCKS) if number else blocks[(seed - LAYER_SEEDS) % len(blocks)]


def from_seed(seed):
    rng = random.Random(seed)
    is_layer = seed >= LAYER_SEEDS
    # A graph with tangents runs eagerly, and the earlier seeds check that.
    derivative = rng.choice(DERIVATIVES[:-2] if is_layer else DERIVATIVES)
    lines, values = ["kept = []"], ["x0", "x1", "x2"]
    for number in range(rng.choice([1, 1, 1, 2])):
        x, y, z = [values[-1], *rng.sample(values[:-1], 2)] if number else values
        if number and rng.random() < 0.3:
            x, y = y, x
        for line in _layer_block(seed, number, rng) if is_layer else rng.choice(BLOCKS):
            lines += (
                (line if isinstance(line, str) else rng.choice(line))
                .format(x=x, y=y, z=z)
                .splitlines()
            )
        values.append(f"v{number}")
        lines.append(f"{values[-1]} = r")
    lines += rng.choice(ENDINGS).format(x=values[-1]).splitlines()
    if rng.random() < 0.3:
        lines.append(f"kept.append({rng.choice(values)})")
    if derivative == "tangent inside":
        lines = ["x0 = forward_ad.make_dual(x0 + 1, fixed)", *lines]
        lines.append("kept = [part for x in kept for part in forward_ad.unpack_dual(x)]")
        lines = ["with forward_ad.dual_level():", *(f"    {line}" for line in lines)]
    names = [name for name in NAMES if re.search(rf"\b{name}\b", " ".join(lines))]
    source = "\n    ".join([f"def function({', '.join(names)}):", *lines, "return kept"])

    dtype = rng.choice([*[torch.float32] * 5, *[torch.bfloat16] * 2, torch.float16])
    layouts = [*["contiguous"] * 20, *["heads inside"] * 10, *["transposed", "sliced"] * 4]
    return Graph(
        seed,
        source,
        names,
        dtype,
        autocast=dtype is torch.float32 and rng.random() < 0.3,
        # Dynamo cannot trace `make_dual` with symbolic sizes, whatever the backend.
        dynamic=rng.random() < (0.12 if is_layer else 0.04) and derivative != "tangent inside",
        derivative=derivative,
        shape=(2, rng.choice([1, 3, 3, 3]), rng.choice([*[9] * 8, 3, 140]), 16),
        layouts={name: rng.choice([*layouts, "negated"]) for name in (*NAMES[:3], "cache")},
    )
