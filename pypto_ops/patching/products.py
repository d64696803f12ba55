"""Linear layers, and modules whose own code multiplies matrices, as a router's does."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pypto_ops.patching.classes import Mixin, add_mixin, original_class, original_forward
from pypto_ops.patching.operands import suit
from pypto_ops.patching.report import Left
from pypto_ops.planning.attention import MAX_HEAD_SIZE

ops = torch.ops.pypto
# What a module's code may say, and the op that then runs.
_SPELLINGS = dict.fromkeys(["linear", "addmm"], "linear")
_SPELLINGS |= dict.fromkeys(["matmul", "mm", "bmm", "@"], "matmul")
_SPELLINGS["scaled_dot_product_attention"] = "attention"


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    fits = suit(input, weight, bias) and weight.dim() == 2
    return ops.linear.default(input, weight, bias) if fits else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    return None if scales else _linear(mat1, mat2.t(), input)


def _matmul(input: Tensor, other: Any = None, **others: Any) -> Tensor | None:
    return ops.matmul.default(input, other) if not others and suit(input, other) else None


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not suits_attention(query, key, value):
        return None
    return ops.attention(
        query, key, value, attn_mask, is_causal, scale, dropout_p=dropout_p
    ).contiguous()


def suits_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        suit(q, k, v)
        and q.dim() == k.dim() == v.dim() == 4
        and q.size(0) == k.size(0)
        and k.shape[:3] == v.shape[:3]
        and q.size(1) % k.size(1) == 0
        and max(q.size(3), v.size(3)) <= MAX_HEAD_SIZE
    )


# Each gives None for a call that it cannot take.
_REDIRECTS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.scaled_dot_product_attention: _sdpa,
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm], _matmul),
    **dict.fromkeys([Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm], _matmul),
}


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _REDIRECTS and (result := _REDIRECTS[function](*args, **kwargs)) is not None:
            return result
        return function(*args, **kwargs)


class Redirected(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return super().forward(*args, **kwargs)  # type: ignore[misc]


class Linear(Mixin):
    """The same as `Redirected`, with less work for the host."""

    def forward(self: Any, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        result = _linear(input, weight, bias)
        return F.linear(input, weight, bias) if result is None else result


def patch_linear(module: nn.Module) -> list[str]:
    if original_forward(module) is not nn.Linear.forward:
        return []
    add_mixin(module, Linear)
    return ["linear"]


def redirect_products(module: nn.Module) -> list[str]:
    names = {_SPELLINGS.get(word) for word in _words(original_class(module))} - {None}
    if names:
        add_mixin(module, Redirected)
    return sorted(map(str, names))


def note_products(module: nn.Module) -> None:
    if _SPELLINGS.keys() & _words(original_class(module)):
        raise Left("the products in its own forward stay with PyTorch")


def note_other_products(module: nn.Module) -> None:
    if found := sorted({"einsum", "baddbmm"} & _words(original_class(module))):
        raise Left(f"no op stands for its {' and '.join(found)}")


@functools.cache
def _words(cls: type) -> set[str]:
    """The names and operators in `forward`, and in the methods and functions that it mentions."""
    waiting = [vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)]
    words, seen = set[str](), set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not inspect.isfunction(function):
            continue
        seen.add(function)
        for word in _words_in(function.__code__):
            words.add(word)
            # The eager attention that a model falls back on is `attention.py`'s to decide.
            if not word.endswith("eager_attention_forward") and word not in vars(nn.Module):
                found = function.__globals__.get(word) or getattr(cls, word, None)
                is_its_own = getattr(found, "__module__", None) == function.__module__
                waiting += [found] if is_its_own and inspect.isfunction(found) else []
    return words


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for instruction in dis.get_instructions(code):
        if instruction.argrepr == "@" or instruction.opname == "BINARY_MATRIX_MULTIPLY":
            yield "@"
        elif isinstance(instruction.argval, CodeType):
            yield from _words_in(instruction.argval)
