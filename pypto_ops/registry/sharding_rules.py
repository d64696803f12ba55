"""Along which axes each op's work can be divided between ranks.

A rule takes the op's arguments, with a shape in place of each tensor, and labels the axes as
`einsum` does. The work can be cut along any label. An input without that label is replicated, and
an output without it is a partial sum. An axis labelled None is never cut.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Size

Labels = list[Hashable]


@dataclass(frozen=True)
class Division:
    inputs: list[Labels | None]  # for each tensor argument, and None for an absent one
    outputs: list[Labels | None]  # None for one that is the same on all ranks
    addends: tuple[int, ...] = ()  # inputs that are added to the result, partial or not
    evenly: Hashable = None  # a label that may only be cut into equal shares


def _against(shape: Size | None, *others: Size | None) -> Labels | None:
    """Numbers the axes from the right, leaving out those that are broadcast."""
    if shape is None:
        return None
    shapes = [other for other in (shape, *others) if other is not None]
    return [
        axis if shape[axis] != 1 or all(len(x) < -axis or x[axis] == 1 for x in shapes) else None
        for axis in range(-len(shape), 0)
    ]


def _numbered(rank: int) -> Labels:
    return list(range(-rank, 0))


def _without(label: Hashable, labels: Labels | None) -> Labels | None:
    return labels and [None if x == label else x for x in labels]


def _elementwise(*args: Any, outputs: int = 1) -> Division:
    shapes = [arg for arg in args if isinstance(arg, Size)]
    result: Labels | None = _numbered(max(map(len, shapes)))
    return Division([_against(shape, *shapes) for shape in shapes], [result] * outputs)


def _along(axis: int, *args: Any, outputs: int = 1) -> Division:
    """As `_elementwise`, but each rank needs the whole of one axis."""
    free = _elementwise(*args, outputs=outputs)
    return Division(
        [_without(axis, x) for x in free.inputs], [_without(axis, x) for x in free.outputs]
    )


def _rows(*args: Any) -> Division:
    return _along(-1, *args)


def _softmax(*args: Any) -> Division:
    rank, dim = len(args[0]), args[-1]
    return _along(dim if dim < 0 else dim - rank, *args)


def _norm_backward(*args: Any) -> Division:
    rows, for_weight = _rows(*args), args[-1]
    return Division(rows.inputs, [*rows.outputs, [None] if for_weight else None])


def _sum_rows(x: Size, dtype: Any) -> Division:
    return Division([["rows", "cols"]], [["cols"]])


def _matmul(a: Size, b: Size) -> Division:
    rows: Labels = ["m"] if len(a) > 1 else []
    cols: Labels = ["n"] if len(b) > 1 else []
    batch_a, batch_b = (_against(x[:-2], a[:-2], b[:-2]) or [] for x in (a, b))
    batch = _numbered(max(len(batch_a), len(batch_b)))
    return Division([[*batch_a, *rows, "k"], [*batch_b, "k", *cols]], [[*batch, *rows, *cols]])


def _linear(
    x: Size, weight: Size, bias: Size | None, activation: str, residual: Size | None
) -> Division:
    product = Size((*x[:-1], weight[0]))
    *batch, n = _against(product, residual) or []
    k = "k" if activation == "none" else None
    inputs = [[*batch, k], [n, k], *(_against(y, product, residual) for y in (bias, residual))]
    return Division(inputs, [_numbered(max(len(x), len(residual or ())))], addends=(2, 3))


def _quant_matmul(
    a: Size, b: Size, scale_a: Size, scale_b: Size, bias: Size | None, out_dtype: Any
) -> Division:
    rows: Labels = _numbered(len(a))[:-1]
    per_row: Labels = [None] * len(scale_a)
    if scale_a.numel() != 1:
        per_row[: len(rows)] = rows
    per_column = [_without(-2, _against(x, b)) for x in (scale_b, bias)]
    return Division([[*rows, None], [None, -1], per_row, *per_column], [[*rows, -1]])


def _attention(q: Size, k: Size, v: Size, mask: Size | None, *options: Any) -> Division:
    heads: Labels = [-4, -3, None, None]
    scores = _against(mask, q)
    inputs = [heads, heads, heads, _without(-1, _without(-2, scores))]
    # Heads that share their keys must stay on one rank.
    return Division(inputs, [heads, heads[:3]], evenly=-3 if q[1] != k[1] else None)


def _attention_backward(grad: Size, q: Size, k: Size, v: Size, *args: Any) -> Division:
    _, _, mask, _, _, needs_mask_grad = args
    forward = _attention(q, k, v, mask)
    *operands, scores = forward.inputs
    inputs = [operands[0], *operands, *forward.outputs, scores]
    return Division(inputs, [*operands, scores if needs_mask_grad else None], evenly=forward.evenly)


RULES: dict[str, Callable[..., Division]] = {
    "add": _elementwise,
    "swiglu": _elementwise,
    "_swiglu_backward": functools.partial(_elementwise, outputs=2),
    "_activation_backward": _elementwise,
    "softmax": _softmax,
    "_softmax_backward": _softmax,
    "layer_norm": _rows,
    "rms_norm": _rows,
    "add_rms_norm": functools.partial(_along, -1, outputs=2),
    "_norm_backward": _norm_backward,
    "rope": _rows,
    "_rope_backward": _rows,
    "_sum_rows": _sum_rows,
    "matmul": _matmul,
    "linear": _linear,
    "quant_matmul": _quant_matmul,
    "_attention_forward": _attention,
    "_attention_backward": _attention_backward,
}
