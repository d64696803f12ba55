"""Walks a model, and offers each module to each kind of patch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from pypto_ops.patching import attention, experts, loss, mlps, norms, products, rotary
from pypto_ops.patching.classes import remove_mixins
from pypto_ops.patching.masks import Turn
from pypto_ops.patching.report import Left, PatchReport

_COMPUTE_NOTHING = (nn.Identity, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential)


def patch_model(model: nn.Module) -> PatchReport:
    modules, report = dict(model.named_modules()), PatchReport()
    patch_norm = functools.partial(norms.patch_norm, known={})
    # A module that one of these takes has nothing left to patch.
    whole = products.patch_linear, patch_norm, experts.patch_experts, mlps.patch_mlp
    token = object()
    for number, (name, module) in enumerate(modules.items()):
        offer = functools.partial(_offer, report, name, module)
        offer(remove_mixins)
        if isinstance(module, torch.jit.ScriptModule):
            report.left[name] = "it is TorchScript"
        elif isinstance(module, PreTrainedModel):
            offer(loss.patch_loss)
            offer(products.note_products)  # its class stays, since that is saved with it
        elif isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention) and name:
            report.left[name] = "nn.MultiheadAttention uses its weights, and does not call it"
        elif not any(map(offer, whole)):
            owner, turn = _owner(modules, name), Turn(token, number)
            offer(functools.partial(attention.patch_attention, owner=owner, turn=turn))
            offer(rotary.patch_rotary)
            offer(products.redirect_products)
            offer(products.note_other_products)
    _note_the_rest(modules, report)
    return report


def _offer(
    report: PatchReport, name: str, module: nn.Module, patch: Callable[[Any], list[str] | None]
) -> bool:
    try:
        if found := patch(module):
            report.replaced.setdefault(name, []).extend(found)
        return bool(found)
    except Left as reason:
        report.left[name] = "; ".join(filter(None, [report.left.get(name), str(reason)]))
        return False


def _owner(modules: dict[str, Any], name: str) -> Any:
    while name and not isinstance(modules[name], PreTrainedModel):
        name = name.rpartition(".")[0]
    return modules[name]


def _note_the_rest(modules: dict[str, Any], report: PatchReport) -> None:
    """A module with children only joins them, so it is not listed."""
    for name, module in modules.items():
        if name in report.replaced or name in report.left or isinstance(module, _COMPUTE_NOTHING):
            continue
        parent, _, child = name.rpartition(".")
        wiring = vars(modules[parent]).get("_pypto_wiring")
        is_gate = child == "act_fn" and any(vars(modules[parent]).get("_pypto_gate", ()))
        if not (module._modules or is_gate or (wiring and wiring.child == child)):
            report.left[name] = f"no op stands for {type(module).__name__}"
