"""Replaces those of Inductor's decompositions whose results differ from eager's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch.inductor import select_decomp_table

aten = torch.ops.aten


class _Decompositions(dict[Any, Callable[..., Any]]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles the table into its cache key, and skips the cache if it cannot."""
        return decompositions, ()


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's table for its current settings, with our replacements."""
    table = _Decompositions(select_decomp_table())
    table[aten.var_mean.correction] = _var_mean
    # A factor of 0 in a small `addmm` ignores its term, NaNs and all.
    table[aten.addmm.default] = functools.partial(_unless_ignoring, table[aten.addmm.default])
    for op in (aten.index_select, aten.index_add, aten.index_copy):
        table[op.default] = functools.partial(_without_wrapping, table[op.default])
    return table


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Inductor's mean is off by its sum's rounding, which a norm magnifies if the spread is small.

    So this adds the mean of the centered values to it, in the pass that finds the variance.
    """
    if x.is_complex() or not x.dim() or correction != 0:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = dim or list(range(x.dim()))
    estimate = wide.mean(axes, keepdim=True)
    centered = wide - estimate
    rest = centered.mean(axes, keepdim=True)
    variance = ((centered * centered).mean(axes, keepdim=True) - rest * rest).clamp_min(0)
    results = (variance.to(x.dtype), (estimate + rest).to(x.dtype))
    return results if keepdim else tuple(y.squeeze(axes) for y in results)


def _unless_ignoring(decompose: Callable[..., Any], *args: Any, **factors: Any) -> Any:
    return NotImplemented if 0 in factors.values() else decompose(*args, **factors)


def _without_wrapping(
    decompose: Callable[..., Any], x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Eager refuses a negative index, which Inductor wraps. So this moves it out of bounds."""
    size = x.shape[dim] if x.dim() else 1
    return decompose(x, dim, index.masked_fill(index < 0, size), *args, **kwargs)
