"""Blocks for `random_graphs.py`: what a decoder layer or a training step does, and near misses.

As there, a block reads {x}, {y} and {z}, and leaves a [B, H, S, D] result in r. D is 16.
"""

import torch
from torch import Tensor

import pypto_ops  # noqa: F401


@torch.library.custom_op("random_graphs::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, part: Tensor) -> None:
    total.add_(part)


@torch.library.custom_op("random_graphs::exchange", mutates_args=["first", "others"])
def exchange(first: Tensor, others: list[Tensor]) -> Tensor:
    old = first.clone(memory_format=torch.contiguous_format)
    first.copy_(others[0])
    others[-1].neg_()
    return old


exchange.register_fake(lambda first, others: first.new_empty(first.shape))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def repeat_heads(x, times):
    b, h, s, d = x.shape
    return x[:, :, None].expand(b, h, times, s, d).reshape(b, h * times, s, d)


def steps(like):
    return torch.arange(like.size(2), device=like.device)


def store_kv(k, v, k_pages, v_pages, slots):
    if k.dtype is not torch.float64:
        return torch.ops.pypto.store_kv(k, v, k_pages, v_pages, slots)
    for tokens, pages in ((k, k_pages), (v, v_pages)):
        pages.flatten(0, 1)[slots[slots >= 0]] = tokens[slots >= 0]


SCOPE = {f.__name__: f for f in (rotate_half, repeat_heads, steps, store_kv)}
SCOPE |= {"accumulate": accumulate, "exchange": exchange}

LINK = (
    *("r = r + {y}", "r = r * {z}", "r = r * gain", "r = F.silu(r)", "r = r.tanh() - 1"),
    *("r = r.to(wide)", "r = r * heat", "r = r * scalar", "r = r @ weight", "", "", ""),
)
START = (*["r = {x}"] * 3, "r = {x} * {y}", "r = {x} @ weight", "r = F.rms_norm({x}, (16,), gain)")
KEEP = (*[""] * 5, "kept.append(t)")

ROTARY = [
    START,
    (
        *["r = r * cos + rotate_half(r) * sin"] * 2,
        "r, t = (u * cos + rotate_half(u) * sin for u in (r, {y}[:, :1]))\nkept.append(t)",
        "a, b = r.chunk(2, -1)\nc, s = cos[:, :8], sin[:, :8]\n"
        "r = torch.cat([a * c - b * s, b * c + a * s], -1)",
        "a = r[..., :8]\n"
        "r = torch.cat([a * cos[:, :8] + rotate_half(a) * sin[:, :8], r[..., 8:]], 3)",
        "r = r * cos + torch.stack([-r[..., 1::2], r[..., ::2]], -1).flatten(-2) * sin",
        "r = r * cos + torch.cat([-r[..., 5:], r[..., :5]], -1) * sin",
        "t = rotate_half(r)\nkept.append(t)\nr = r * cos + t * sin",
        "r = (r.to(wide) * cos + rotate_half(r.to(wide)) * sin).to(r.dtype)",
        "t = steps(r)[:, None].to(wide) * gain[:8].to(wide)\nt = torch.cat([t, t], -1)\n"
        "r = r * t.cos().to(r.dtype) + rotate_half(r) * t.sin().to(r.dtype)",
    ),
    LINK,
]
JOIN = [
    START,
    (
        "t = torch.cat([r * 2, {y}.tanh()], -1)\nr = t[..., 8:24]",
        "t = torch.cat([r, {y} + 1, {z}], 2)\nr = t[:, :, ::3]",
        "t = torch.cat([r[:1].relu(), {y}[1:].to(wide)])\nr = t",
        "t = torch.cat([r[..., :0], r[..., :3].exp(), r[..., 3:]], 3)\nr = t",
        "t = torch.cat([r, r], 1).sigmoid()\nr = t.chunk(2, 1)[1]",
        "t = torch.cat([r.mT, {y}.mT * 2], 2)\nr = t.mT[..., 1:17]",
        "t = torch.stack([r + 1, {y} * {z}])\nr = t[0] * t[1]",
        "t = torch.stack([r.neg(), {y}], -1) * 2\nr = t.sum(-1)",
        "t = r.sigmoid()\na, b, c = t.split([3, 8, 5], -1)\nr = torch.cat([c * 2, a, b + 1], -1)",
        "t = torch.cat([r, {y}], -1) + 1\na, b = t.chunk(2, -1)\nr = F.silu(a) * b",
        "t = F.pad(r.tanh(), (1, 2), value=0.5)\nr = t[..., :16] + t[..., 3:]",
        "t = F.pad(r + 1, (0, 0, 1, -1))\nr = t.exp()",
        "t = F.pad(r, (-3, 3, 2, 0), value=-2.0) * 3\nr = t[:, :, 1:-1]",
        "t = r.exp()\nr = t.roll(3, -1) - t[:, :, :1]",
    ),
    KEEP,
    LINK,
]
TRANSPOSE = [
    START,
    (
        "t = (r + 1).transpose(1, 2).contiguous()\nr = t.transpose(1, 2)",
        "t = r.transpose(1, 2).contiguous().flatten(2).tanh()\nr = t.view(r.shape)",
        "t = r.mT.contiguous() * 2\nr = t.mT",
        "t = r.relu().permute(2, 0, 3, 1).reshape(-1, 16)\nr = t.view(r.shape)",
        "t = r.transpose(0, 1) + {y}.transpose(0, 1).contiguous()\nr = t.transpose(0, 1)",
        "t = r.mT.to(wide, memory_format=torch.contiguous_format, copy=True)\nr = t.mT",
        "t = r[:, :1].exp().expand_as(r).contiguous()\nr = t",
    ),
    KEEP,
    LINK,
]
HEADS = [
    "q = torch.cat([{x}, {z}], 1)",
    (
        *["k, v = repeat_heads({y}, 2), repeat_heads({z}, 2)"] * 3,
        "k, v = {y}.repeat_interleave(2, 1), {z}.repeat_interleave(2, 1)",
        "k, v = {y}.repeat(1, 2, 1, 1), {z}.repeat(1, 2, 1, 1)",
        "k, v = repeat_heads({y}, 2), {z}.repeat(1, 2, 1, 1)",
        "k, v = repeat_heads({y}[:, :1], q.size(1)), repeat_heads({z}, 2)",
    ),
    (*[""] * 6, "kept.append(k)", "k.mul_(2)", "{y}.mul_(2)"),
    (
        *("r = sdpa(q, k, v, is_causal=True)", "r = sdpa(q, k, v, padding)"),
        *("r = (q @ k.mT * 0.25 + padding).softmax(-1) @ v", "r = q * k + v"),
    ),
    "r = r[:, ::2] - r[:, 1::2]",
]
WINDOW = [
    "s = {x} @ {y}.mT * 0.25",
    (
        *("s = (s / 5).tanh() * 5", "s = 2.0 * torch.tanh(s / 2.0)", "s = (s * 0.5).tanh() * 2"),
        *("s = (s / 5).tanh() * 3", "s = (s / -2).tanh() * -2", "s = (s / heat).tanh() * heat"),
        *("s = ((s + bias) / 2).tanh() * 2", "", ""),
    ),
    "i, j = steps(s)[:, None], steps(s)",
    (
        *("seen = (j <= i) & (i - j < 4)", "seen = (j <= i) & (j > i - count)"),
        *("seen = (i - j).abs() <= 2", "seen = causal(s).triu(-2)", "seen = j <= i + 1"),
        *("seen = (j <= i) & ((i - j < 3) | (j == 0))", "seen = i // 4 == j // 4"),
        "seen = (j <= i) & (j >= i - length)",
    ),
    (
        "r = s.masked_fill(~seen, -math.inf).softmax(-1) @ {z}",
        "r = torch.where(seen, s, -math.inf).softmax(-1, dtype=wide).to({z}.dtype) @ {z}",
        "r = (s + torch.where(seen, 0.0, -1e4).to(s.dtype)).softmax(-1) @ {z}",
        "r = sdpa({x}, {y}, {z}, seen)",
    ),
]
INTEGERS = [
    (
        *("t = steps({x}) + length", "t = ids * 3 - 7", "t = ids.int() - count", "t = ids"),
        *("t = steps({x}) * 2 - ids", "t = ids + 2**33", "t = (ids > 3).cumsum(-1) - 1"),
        "t = torch.arange(5, 5 - 2 * {x}.size(2), -2, device={x}.device)",
    ),
    (
        *("t = t // 3", "t = t % 4", "t = t.clamp(0, 5)", "t = -t.abs()", "t = t & 6", "t = t * t"),
        *("t = torch.div(t, -2, rounding_mode='trunc')", "t = torch.where(labels < 0, t, 1)"),
        *("t = torch.maximum(t, labels)", "t = t.int()", "t = t.masked_fill(ids == 2, -1)", ""),
    ),
    KEEP,
    ("t = t > 2", "t = (t != 1) & (ids < 8)", "t = ~(t >= count) ^ (labels == 3)", "t = t.bool()"),
    KEEP,
    (
        *("r = {x} * t[..., None]", "r = torch.where(t[..., None], {x}, {y})"),
        *("r = {x}.masked_fill(t.unsqueeze(-1), 2)", "r = {x} + (t + ids)[..., None] / 4"),
        "r = {x} + (1 - t.to({x}.dtype))[..., None] * -3",
    ),
]
SCALARS = [
    START,
    (
        *("r = r * count + heat", "r = r / r.size(2)", "r = r * length", "r = r - scalar.exp()"),
        *("r = r / (1 - 0.9 ** (length + 1).to(wide))", "r = r.clamp(max=heat)"),
        "r = r + (count > 2)",
        *("r = torch.where(length > 1, r, {y})", "r = r.add({y}, alpha=heat)", "r = r * gain[3]"),
        *("r = r + torch.full_like(r, count)", "r = r * scalar\nscalar.mul_(2)"),
        "r = r * scalar.cpu()",
    ),
    LINK,
]
GATHER = [
    (
        *("r = F.embedding(ids, table)", "r = F.embedding(ids.int(), table, padding_idx=2)"),
        *("r = table[ids]", "r = table[ids - 11]", "r = F.embedding(ids // 2, table[::2] * 2)"),
        "r = table.index_select(0, ids.flatten()).view({x}.shape)",
        "r = F.embedding(ids, table) + F.embedding(steps({x}) % 11, table)",
        *("r = cache[:, :, slots]", "r = cache.index_select(2, steps({x}) + length)"),
        *("r = {x}[..., labels[0, 0, :1].clamp(0)] + {y}", "r = table.t().contiguous().t()[ids]"),
        "r = {x}.gather(-1, ids[..., None].expand_as({x}))",
        "r = table[ids]\ntable.mul_(2)",
    ),
    LINK,
    "r = r + {x}",
]
CACHE = [
    START,
    "n, r = r.size(2), r.to(cache.dtype)",
    (
        *["t = 0"] * 4,
        "t = cache[:, :, :n] * 2",
        "t = cache.sum(2, True)",
        "t = cache[0, :, :n] + 1",
    ),
    (
        *["cache.index_copy_(2, steps(r) + length, r)\nlength += n"] * 3,
        "at = steps(r) + length\nlength += n\ncache[0].index_copy_(1, at, r[1])",
        *("cache[:, :, slots] = r", "cache[1, 0, slots] = r[0, 0] + 1", "cache[:, :, slots] += r"),
        "cache[:, :, slots] = r\ncache[:, :, slots[:2]] = cache[:, :, slots[1:3]] * 2",
        "cache[:, :, slots] = gain.to(r.dtype)",
        "cache.index_add_(2, ids[0, 0] % 3, r)",
        "cache.transpose(0, 2).index_put_((slots,), r.transpose(0, 2))",
        *("cache[:, :, 2 : n + 2] = r", "cache[:, :, count : count + n] += r"),
        *("cache[:, :, 1 : 2 * n : 2] = r.to(wide)", "cache[0].zero_()\ncache[1, :, -n:] = r[0]"),
        "cache[:, :, 1 : n + 1] = cache[:, :, :n] + r",
        "cache[:, :, :n, :8] = r[..., 8:]\ncache[:, :, :n, 8:] = -r[..., :8]",
        "cache.copy_(torch.cat([cache[:, :, n:], r], 2))",
        "kept.append(cache.index_copy(2, steps(r), r))",
        "cache = cache * 2\ncache[:, :, slots] = r\nkept.append(cache)",
    ),
    (
        *("r = sdpa(r, cache, cache)", "r = cache[:, :, :n] + r", "r = r + cache.mean(2, True)"),
        *("kept.append(cache[:, :, :n])", "r = r * length", ""),
    ),
    "r = r + t",
]
OPTIMIZER = [
    "with torch.no_grad():",
    (
        "    for p, g in (({x}, {y}), (weight, table[:1]), (gain, row)):\n"
        "        p.add_(g, alpha=-heat)",
        "    {y}.mul_(0.9).add_(fixed)\n    {x}.sub_({y}, alpha=0.1)\n    gain.mul_(0.5)",
        "    {y}.lerp_(fixed.to({y}.dtype), 0.1)\n"
        "    {z}.abs_().mul_(0.99).addcmul_(fixed, fixed, value=0.01)\n"
        "    length += 1\n"
        "    {x}.addcdiv_({y} / (1 - 0.9 ** length.to(wide)), {z}.sqrt() + 0.1, value=-0.5)",
        "    torch._foreach_mul_([{x}, weight, gain], 0.9)\n"
        "    torch._foreach_add_([{x}, weight, gain], [{y}, weight.t().clone(), row], alpha=0.5)",
        "    t = {x} + {y}\n    {y}.copy_({x})\n    {x}.copy_(t)",
        "    weight.copy_(weight.t() * 0.5)\n    gain.sub_(gain.mean())\n    {x}.mul_(gain)",
        "    {x}.sub_({x}[:, :, :1].clone())\n    {y}.copy_({y}.flip(-1) + 1)",
        "    weight.sub_({x}.flatten(0, 2).t() @ {y}.flatten(0, 2), alpha=0.1)",
        "    weight.copy_(weight @ weight)",
    ),
    ("r = {x}", "r = {x} + {y}", "r = {x} @ weight"),
]
MUTATING = [
    START,
    "n, t = r.size(2), r.detach().to(cache.dtype)",
    (
        *("accumulate(fixed, t)", "accumulate(cache[:, :, 1 : n + 1], t)"),
        *("accumulate(cache[1], gain.detach())", "accumulate(cache[0], cache[1])"),
        "u = fixed * 2\naccumulate(fixed, t)\nr = r + u",
        "u = fixed * 2\nr = r + u\naccumulate(u, t)\nr = r * u",
        "u, w = fixed + 1, fixed + 1\naccumulate(u, w)\nr = r + u * w",
        "u = torch.zeros_like(t)\naccumulate(u[..., ::2], t[..., 8:])\nkept.append(u)",
        "r = r + exchange(cache[:, :, :n], [fixed, cache[:, :, n:]])",
        "k, v = t[0].transpose(0, 1), t[1].transpose(0, 1)\n"
        "store_kv(k, v, pages[0], pages[1], slots)\nkept.append(pages.sum(1))",
    ),
    ("r = r + fixed", "r = r * cache[:, :, :n]", ""),
]
COLUMNS = [
    START,
    LINK,
    (
        *("t = r.sum((0, 1, 2))", "t = r.flatten(0, 2).sum(0, keepdim=True)", "t = r.sum(0)"),
        *("t = r.mean((0, 1, 2), True)", "t = r.sum((0, 1, 2), dtype=wide)", "t = r.sum(1, True)"),
        *("t = r.sum((0, 2), True)", "t = r.amax((0, 1, 2))", "t = r.sum()", "t = r.sum(2, True)"),
        "t = (r * {y}).sum((0, 1, 2))\nkept += [r.sum((0, 1, 2)), r.sum(-1)]",
    ),
    ("t = t * 0.1", "t = t.to({x}.dtype)", "kept.append(t)", ""),
    ("r = r - t", "r = {y} * t"),
]
LOSS = [
    START,
    "s, at = r.flatten(0, 2), labels.flatten()",
    (
        *("t = F.cross_entropy(s, at)", "t = F.cross_entropy(s.to(wide), at, reduction='sum')"),
        "t = F.cross_entropy(s, at, reduction='none').view(labels.shape)[..., None]",
        "t = F.cross_entropy(s, at, label_smoothing=0.1)",
        "t = F.cross_entropy(s, at, row.abs().to(s.dtype))",
        "t = F.cross_entropy(s, ids.flatten(), ignore_index=2)",
        "t = F.cross_entropy(r[:, :, :-1].flatten(0, 2), labels[..., 1:].flatten())",
        "t = F.cross_entropy(r.movedim(3, 1), labels)",
        "t = F.cross_entropy(s, {y}.flatten(0, 2).softmax(-1))",
        "t = F.nll_loss(s.log_softmax(-1), at)",
        "u = s.log_softmax(-1)\nkept.append(u)\nt = F.nll_loss(u, at)",
        "t = r.logsumexp(-1, True) - r.gather(-1, ids[..., None])",
        *("t = F.mse_loss(r, {y}.to(r.dtype))", "t = (r - {y}).abs().mean()"),
    ),
    ("kept.append(t)", "r = {y} * t"),
]
SIBLINGS = [
    ("t = {x}", "t = {x}", "t = F.rms_norm({x}, (16,), gain)"),
    (
        *["q, k, v = F.linear(t, wq, bq), F.linear(t, wk, bk), F.linear(t, wv, bv)"] * 2,
        "q, k, v = F.linear(t, wq), F.linear(t, wk), F.linear(t, wv)",
        "q, k, v = F.linear(t, wq, bq).relu(), F.linear(t, wk), F.linear(t, wv, bv) * 2",
        "q, k, v = t @ wq.t().contiguous(), F.linear(t, wk, bk), F.linear({y}, wv)",
        "q, k = F.linear(t, wq), F.linear(t, wk)\nv = F.linear(t, wv * q.mean())",
        "q = F.linear(t, wq)\nwq.mul_(2)\nk, v = F.linear(t, wq[:8]), F.linear(t, wv)",
        "q, k, v = F.linear(t, wq), F.linear(t, wq[4:12]), F.linear(t, wv) + F.linear(t, wv, bv)",
    ),
    (*[""] * 3, "kept += [q, k, v]", "kept.append(k.mul_(2))"),
    "r = q[..., 3:19] * v[..., 24:] + k.repeat(1, 1, 1, 2)",
]
GATED = [
    (
        *["g, u = F.linear({x}, wq), F.linear({x}, up)"] * 3,
        "g, u = F.linear({x}, wq, bq), F.linear({x}, up, bv[:24])",
        "g, u = F.linear({x}, wq), F.linear({y}, up)",
        "g, u = F.linear({x}, wq), F.linear({x}, up[:1])",
        "g, u = F.linear({x}, torch.cat([wq, up])).chunk(2, -1)",
    ),
    (
        *["t = F.silu(g) * u"] * 2,
        *("t = u * F.gelu(g, approximate='tanh')", "t = g.relu().square() * u + bq"),
        *("t = F.silu(g) * u\nkept.append(g)", "t = g * u.sum(-1, True)"),
        "t = (g.clamp(max=1) * (1.7 * g).sigmoid()) * (u + 1)",
    ),
    ("r = t @ up", "r = {x} + t @ wq", "r = t[..., :16]"),
]
BLOCKS = [ROTARY, JOIN, TRANSPOSE, HEADS, WINDOW, INTEGERS, SCALARS, GATHER, CACHE, OPTIMIZER]
BLOCKS += [MUTATING, COLUMNS, LOSS, SIBLINGS, GATED]

WEIGHTS = ["gain", "table", "wq", "wk", "wv", "up", "bq", "bv"]  # these may need gradients
INDICES = ["ids", "labels", "slots", "length", "count"]
NAMES = [*WEIGHTS, *INDICES, "bk", "cos", "sin", "cache", "pages"]


def values(shape, draw, randn, generator):
    b, h, s, d = shape
    room = 2 * s + 3
    labels = torch.randint(-4, d, (b, h, s), generator=generator)
    slots = torch.randperm(room, generator=generator)[:s]
    slots[::2] -= room
    widths = {"q": 24, "k": 8, "v": 40}
    return {
        **{f"w{name}": randn(width, d, scale=d**-0.5) for name, width in widths.items()},
        **{f"b{name}": randn(width) for name, width in widths.items()},
        "up": randn(24, d, scale=d**-0.5),
        "gain": randn(d),
        "table": randn(11, d),
        "cos": randn(s, d),
        "sin": randn(s, d),
        "cache": randn(b, h, room, d),
        "pages": randn(2, room // 4 + 1, 4, h, d),
        "ids": torch.randint(11, (b, h, s), generator=generator),
        "labels": labels.masked_fill(labels < 0, -100),
        "slots": slots,
        "length": torch.tensor(draw % 4),
        "count": 2 + draw % 3,
    }
