"""Norms. Each model spells its own, so a norm is replaced once it has been seen to agree."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pypto_ops.patching.classes import Mixin, add_mixin, original_class, original_forward
from pypto_ops.patching.operands import suit
from pypto_ops.patching.probes import agree, attempt, bare_copy, probing
from pypto_ops.patching.report import Left
from pypto_ops.registry.checks import FLOAT_DTYPES

ops = torch.ops.pypto
# The smallest shows eps, and the largest any clamp.
_SCALES = (1e-4, 1e-2, 1.0, 1e6)


class _Formula(NamedTuple):
    op: str
    eps: str | float  # the name of the module's attribute, or a constant of its code
    adds_one: bool  # to the weight
    is_pytorchs: bool  # the module is a plain nn.LayerNorm

    def eps_of(self, module: nn.Module) -> float:
        return getattr(module, self.eps) if isinstance(self.eps, str) else self.eps


class Norm(Mixin):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight, bias = _vectors(self)
        found = getattr(self, "_pypto_norm", None)
        if not found or kwargs or len(args) != 1 or not suit(x := args[0], weight, bias):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        formula, dtypes = found
        dtype = dtypes.get((x.dtype, None if weight is None else weight.dtype))
        if dtype is None or (weight is not None and weight.shape != x.shape[-1:]):
            return super().forward(x)  # type: ignore[misc]
        if formula.is_pytorchs and not x.is_cpu and torch.is_autocast_enabled(x.device.type):
            dtype = torch.float32  # as autocast has it for F.layer_norm
        weight = weight.float() + 1 if formula.adds_one else weight
        x, eps = x.float() if dtype is torch.float32 else x, formula.eps_of(self)
        if formula.op == "rms_norm":
            return ops.rms_norm.default(x, weight, eps).to(dtype)
        return ops.layer_norm.default(x, weight, bias, eps).to(dtype)


def _vectors(module: nn.Module) -> tuple[Any, Any]:
    found = (getattr(module, name, None) for name in ("weight", "bias"))
    weight, bias = (x if isinstance(x, Tensor) else None for x in found)
    return weight, bias


def patch_norm(module: nn.Module, known: dict[Any, Any]) -> list[str]:
    """`known` keeps the findings for norms that are alike."""
    if "norm" not in type(module).__name__.lower() or any(True for _ in module.children()):
        return []
    shapes = {
        name: tuple(x.shape) for name, x in (*module.named_parameters(), *module.named_buffers())
    }
    widths = set(shapes.values()) or {tuple(getattr(module, "normalized_shape", [32]))}
    if shapes.keys() - {"weight", "bias"} or len(widths) > 1 or len(width := widths.pop()) != 1:
        raise Left("it does not have just a weight and a bias along one axis")
    key = (
        original_class(module),
        str(shapes),
        str({k: v for k, v in vars(module).items() if k[0] != "_"}),
    )
    if key not in known:
        with probing():
            known[key] = _identify(module, width[0], list(shapes))
    if known[key] is None:
        raise Left("it computes neither RMSNorm nor LayerNorm over the last axis")
    add_mixin(module, Norm)
    vars(module)["_pypto_norm"] = known[key]
    return [known[key][0].op]


def _identify(module: nn.Module, width: int, names: list[str]) -> Any:
    """Its formula, and its result's dtype for each dtype of x and the weight."""

    def run(x: Tensor, dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
        given = dict.fromkeys(module._parameters) | {k: v.to(dtype) for k, v in vectors.items()}
        bare = bare_copy(module, _parameters=given, training=training)
        return attempt(type(bare).forward, bare, x.clone())

    vectors = {name: torch.randn(width) for name in names}
    shapes = [(2, 3, width), (2, 3, 2, width)]
    inputs = [scale * (torch.randn(shape) + 0.5) for scale, shape in product(_SCALES, shapes)]
    results = [(x, run(x, training=training)) for x in inputs for training in (False, True)]
    epsilons: list[Any] = [name for name, value in vars(module).items() if type(value) is float]
    epsilons += [x for x in original_forward(module).__code__.co_consts if type(x) is float]
    is_pytorchs = original_forward(module) is nn.LayerNorm.forward
    choices = product(["rms_norm", "layer_norm"], epsilons, [False, True], [is_pytorchs])
    for formula in map(_Formula._make, choices):
        eps = formula.eps_of(module)
        if all(agree(y, attempt(_apply, formula, x, eps, **vectors)) for x, y in results):
            pairs = product(FLOAT_DTYPES, FLOAT_DTYPES if "weight" in names else [None])
            outputs = {(a, b): run(torch.randn(2, width).to(a), b or a) for a, b in pairs}
            return formula, {pair: y.dtype for pair, y in outputs.items() if y is not None}
    return None


def _apply(formula: _Formula, x: Tensor, eps: float, weight: Any = None, bias: Any = None) -> Any:
    weight = weight + 1 if formula.adds_one else weight
    if formula.op == "layer_norm":
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps) if bias is None else None
