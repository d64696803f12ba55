"""Walks a model, and offers each module to each kind of patch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from pypto_ops.patching import attention, experts, loss, mlps, norms, products, rotary
from pypto_ops.patching.report import Left, PatchReport

_COMPUTE_NOTHING = (nn.Identity, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential)


def patch_model(model: nn.Module) -> PatchReport:
    modules, report = dict(model.named_modules()), PatchReport()

    def offer(name: str, patch: Callable[[Any], list[str]]) -> bool:
        try:
            if found := patch(modules[name]):
                report.replaced.setdefault(name, []).extend(found)
            return bool(found)
        except Left as reason:
            report.left[name] = "; ".join(filter(None, [report.left.get(name), str(reason)]))
            return False

    _give_own_configs(model)
    attending = _switchable(modules, attention.uses_interface, attention.check, report)
    routing = _switchable(modules, experts.interface_of, experts.check, report)
    for name in attending:
        report.replaced[name] = ["attention"]
        # The model around it makes the masks, and may have another config.
        for config in (modules[name].config, _owner(modules, name).config):
            theirs = config._attn_implementation
            config._attn_implementation_internal = attention.NAMES.get(theirs, theirs)
    for name in routing:
        modules[name].config._experts_implementation_internal = experts.NAME
        offer(name, experts.patch_gate)

    patch_norm = functools.partial(norms.patch_norm, known={})
    for name, module in modules.items():
        if isinstance(module, PreTrainedModel):
            offer(name, loss.patch_loss)  # its class stays, since that is saved with it
        elif name in routing or any(offer(name, x) for x in (products.patch_linear, patch_norm)):
            continue
        elif attention.uses_interface(module):
            offer(name, rotary.patch_rotary)
            offer(
                name,
                products.redirect_products if name in attending else products.redirect_attention,
            )
        elif offer(name, rotary.patch_rotary) or not offer(name, mlps.patch_mlp):
            offer(name, products.redirect_products)
    _note_the_rest(modules, report)
    report.replaced = {name: report.replaced[name] for name in modules if name in report.replaced}
    return report


def _give_own_configs(model: nn.Module) -> None:
    """A config names the implementations, and other models may have been built from the same."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _owner(modules: dict[str, Any], name: str) -> Any:
    while name and not isinstance(modules[name], PreTrainedModel):
        name = name.rpartition(".")[0]
    return modules[name]


def _switchable(
    modules: dict[str, Any],
    uses_interface: Callable[[nn.Module], Any],
    check: Callable[[nn.Module, Any], None],
    report: PatchReport,
) -> list[str]:
    """Modules that share a config share their implementation, so one that must stay holds all."""
    configs = {
        name: id(getattr(x, "config", x)) for name, x in modules.items() if uses_interface(x)
    }
    reasons = {}
    for name, config in configs.items():
        try:
            check(modules[name], _owner(modules, name))
        except Left as reason:
            reasons[config] = str(reason)
    report.left |= {name: reasons[config] for name, config in configs.items() if config in reasons}
    return [name for name, config in configs.items() if config not in reasons]


def _note_the_rest(modules: dict[str, Any], report: PatchReport) -> None:
    """A module with children only joins them, so it is not listed."""
    for name, module in modules.items():
        if name in report.replaced or name in report.left or isinstance(module, _COMPUTE_NOTHING):
            continue
        parent, _, child = name.rpartition(".")
        wiring = vars(modules[parent]).get("_pypto_wiring")
        is_gate = child == "act_fn" and vars(modules[parent]).get("_pypto_activation")
        if not (module._modules or is_gate or (wiring and wiring.activation_module == child)):
            report.left[name] = f"no op stands for {type(module).__name__}"
