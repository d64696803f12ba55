"""The rotary embedding.

Models apply it through a function of their own file. A patched module sees our version of that
function, once it has been seen to agree with a form of `rope`.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.patching.classes import WithGlobals, add_mixin, original_forward
from pypto_ops.patching.operands import suit
from pypto_ops.patching.probes import agree, attempt, probing
from pypto_ops.patching.report import Left
from pypto_ops.registry.op import OPS

_NAME = re.compile(r"apply.*(rotary|rope)")
# How a model's cos or sin becomes the one that `rope` takes.
_TABLES: list[Callable[[Tensor], Tensor]] = [
    lambda x: x,
    lambda x: torch.cat([x, x], -1),
    lambda x: x.repeat_interleave(2, -1),
    lambda x: x[..., : x.size(-1) // 2].repeat_interleave(2, -1),
    lambda x: torch.cat([x[..., : x.size(-1) // 2]] * 2, -1),
]
_LAYOUTS = ("halves", "pairs", "pairs to halves")


class _Form(NamedTuple):
    table: Callable[[Tensor], Tensor]
    layout: str
    heads_axis: int  # unless a call gives `unsqueeze_dim`
    keeps_dtype: bool  # where cos and sin have a wider one

    def apply(self, rope: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Any:
        cos, sin = (self.table(x).unsqueeze(axis) for x in (cos, sin))
        return self._rotate(rope, q, cos, sin), self._rotate(rope, k, cos, sin)

    def _rotate(self, rope: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Columns beyond those of `cos` pass through."""
        is_whole = x.size(-1) == cos.size(-1)
        part = x if is_whole else x[..., : cos.size(-1)]
        if self.layout == "pairs to halves":
            part = part.unflatten(-1, (-1, 2)).mT.flatten(-2)
        part = rope(part, cos, sin, self.layout == "pairs")
        part = part.to(x.dtype) if self.keeps_dtype else part
        return part if is_whole else torch.cat([part, x[..., cos.size(-1) :]], -1)


@functools.cache
def _form_of(function: Any) -> _Form | None:
    """It must agree wherever the function works: with a whole table, or a narrower one."""
    rope, calls = OPS["rope"].eager, []
    usual: Any = None  # a call that works without `unsqueeze_dim`
    with probing():
        for width, axis, scale, is_told in product((16, 8, 4), (1, 2), (1, 1e4), (True, False)):
            q, k = (scale * torch.randn(2, n, 5, 16).transpose(1, axis) for n in (4, 3))
            args, told = (q, k, *torch.randn(2, 2, 5, width)), {"unsqueeze_dim": axis}
            results = attempt(function, *(x.clone() for x in args), **told if is_told else {})
            if isinstance(results, tuple):
                calls.append(((*args, axis), results))
                usual = usual if is_told else (*args, axis)
        if usual is None:
            return None
        q, k, cos, sin, axis = usual
        narrow = attempt(function, q.bfloat16(), k.bfloat16(), cos, sin)
        for table, layout in product(_TABLES, _LAYOUTS) if narrow else ():
            form = _Form(table, layout, axis, narrow[0].dtype is torch.bfloat16)
            if all(_agree(theirs, attempt(form.apply, rope, *args)) for args, theirs in calls):
                return form
    return None


def _agree(theirs: tuple[Any, ...], ours: Any) -> bool:
    return ours is not None and len(theirs) == 2 and all(map(agree, theirs, ours))


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return torch.ops.pypto.rope.default(x, cos, sin, interleaved=interleaved)


def _replacement(function: Any, form: _Form) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        is_as_probed = len(args) == 4 and all(name == "unsqueeze_dim" for name in kwargs)
        if not (is_as_probed and suit(*args) and [x.dim() for x in args] == [4, 4, 3, 3]):
            return function(*args, **kwargs)
        q, k, cos, sin = args
        return form.apply(_rope, q, k, cos, sin, kwargs.get("unsqueeze_dim", form.heads_axis))

    return apply


def _functions_of(forward: Any) -> dict[str, Any]:
    found = {x: forward.__globals__.get(x) for x in forward.__code__.co_names if _NAME.search(x)}
    return {name: function for name, function in found.items() if callable(function)}


class Rotary(WithGlobals):
    @staticmethod
    def changed_globals(forward: Any) -> dict[str, Any]:
        functions = _functions_of(forward).items()
        return {name: _replacement(f, form) for name, f in functions if (form := _form_of(f))}


def patch_rotary(module: nn.Module) -> list[str]:
    forward = original_forward(module)
    if not inspect.isfunction(forward) or not (functions := _functions_of(forward)):
        return []
    if not any(map(_form_of, functions.values())):
        raise Left(f"its {', '.join(functions)} is no form of `rope`")
    add_mixin(module, Rotary)
    return ["rope"]
