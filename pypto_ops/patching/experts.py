"""Mixtures of experts, through transformers' `ExpertsInterface`."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations import moe

from pypto_ops.patching.classes import original_class, original_forward
from pypto_ops.patching.mlps import activation_name, gated, gated_op
from pypto_ops.patching.operands import suit
from pypto_ops.patching.report import Left

NAME = "pypto"
MAX_EXPERTS = 1023  # `moe_permute` takes one more, for choices that are dropped
ops = torch.ops.pypto


class _Gate(NamedTuple):
    """Unpickling one imports this file, which registers the implementation."""

    activation: str | None  # without one, the gate stays in the model's own code


def _experts(module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if not suit(x, weights, getattr(module, first), module.down_proj):
        return original_forward(module)(module, x, choices, weights)
    # Under expert parallelism, a choice of another rank's expert names the one after our last.
    count = module.down_proj.size(0)
    rows, offs, index = ops.moe_permute.default(x, choices, count + 1)
    experts = None
    if module.has_bias or getattr(module, "has_post_expert_norm", False):
        weights, choices = weights.masked_fill(choices == count, 0), choices.clamp(max=count - 1)
        experts = choices.new_empty(choices.numel()).index_put(
            (index.flatten(),), choices.flatten()
        )

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        rows = rows if torch.is_autocast_enabled(x.device.type) else rows.to(weight.dtype)
        rows = ops.grouped_mm.default(
            rows, weight if module.is_transposed else weight.mT, offs[:-1]
        )
        return rows + getattr(module, f"{name}_bias")[experts] if module.has_bias else rows

    rows = project(rows, first)
    if activation := module._pypto_gate.activation:
        gate, up = rows.chunk(2, -1)
        rows = gated(gate, up, activation)
    else:
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = project(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)
    return ops.moe_unpermute.default(rows, index, weights).to(x.dtype)


def patch_experts(module: Any) -> list[str]:
    cls: Any = original_class(module)
    if not hasattr(cls, "_apply_gate") or not inspect.isfunction(cls.forward):
        return []
    interface = inspect.getclosurevars(cls.forward).nonlocals.get("experts_interface")
    if interface is not moe.ALL_EXPERTS_FUNCTIONS:
        raise Left("its experts do not go through transformers' usual interface")
    if module.config._experts_implementation == "deepgemm_megamoe":
        raise Left("its experts implementation cannot be changed after loading")
    if module.down_proj.size(0) > MAX_EXPERTS:
        raise Left(f"it has more than {MAX_EXPERTS} experts")
    module.config = copy.copy(module.config)  # other models may have been built from the same
    module.config._experts_implementation_internal = NAME
    is_usual = module.has_gate and cls._apply_gate is moe._default_apply_gate
    gate = module._pypto_gate = _Gate(activation_name(module.act_fn) if is_usual else None)
    gate_ops = [gated_op(gate.activation)] if gate.activation else []
    return ["moe_permute", "grouped_mm", *gate_ops, "moe_unpermute"]


moe.ExpertsInterface.register(NAME, _experts)
