"""Rules for `torch.vmap`.

A rule takes the op, the batch size, the arguments and, for each, whether it is batched. Batched
arguments and all results have the batch as their first axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import OpOverload, pytree

Rule = Callable[[OpOverload, int, Sequence[Any], Sequence[bool]], Any]


def one_by_one(op: OpOverload, size: int, args: Sequence[Any], batched: Sequence[bool]) -> Any:
    pairs = list(zip(args, batched, strict=True))
    if size == 0:
        sample = op(*(x.new_zeros(x.shape[1:]) if is_batched else x for x, is_batched in pairs))
        return pytree.tree_map(lambda out: out[None][:0], sample)
    results = [op(*(x[i] if is_batched else x for x, is_batched in pairs)) for i in range(size)]
    return pytree.tree_map(lambda *outs: torch.stack(outs), *results)


def broadcasting(*names: str) -> Rule:
    """One call, for an op in which these arguments broadcast against each other.

    If any other argument is batched, the samples run one by one.
    """

    def rule(op: OpOverload, size: int, args: Sequence[Any], batched: Sequence[bool]) -> Any:
        named = [i for i, argument in enumerate(op._schema.arguments) if argument.name in names]
        ranks = {i: args[i].dim() - batched[i] for i in named if args[i] is not None}
        # A sample with no axes promotes differently from a row of them.
        if any(is_batched and not ranks.get(i) for i, is_batched in enumerate(batched)):
            return one_by_one(op, size, args, batched)
        rank = max(ranks.values())
        return op(*(with_rank(x, rank) if batched[i] else x for i, x in enumerate(args)))

    return rule


def with_rank(samples: Tensor, rank: int) -> Tensor:
    """Gives each sample `rank` axes, so that the batch stays in front when it is broadcast."""
    return samples[(slice(None), *[None] * (rank + 1 - samples.dim()))]


def register(library: torch.library.Library, op: OpOverload, rule: Rule) -> None:
    defaults = [argument.default_value for argument in op._schema.arguments]

    def call(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        batched = [isinstance(dim, int) for dim in dims]
        moved = [
            x.movedim(dim, 0) if isinstance(dim, int) else x
            for x, dim in zip(args, dims, strict=True)
        ]
        # The dispatcher drops trailing arguments that have their defaults.
        dropped = defaults[len(args) :]
        result = rule(op, info.batch_size, moved + dropped, batched + [False] * len(dropped))
        return result, pytree.tree_map(lambda _: 0, result)

    torch.library.register_vmap(op, call, lib=library)
