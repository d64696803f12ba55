"""`pypto_ops.patch`, which puts a transformers model on the library's ops with no `torch.compile`.

transformers is imported only when `patch` is called.
"""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.patching.report import PatchReport

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model) -> _Model:
    """Changes the model in place, and returns it. `patch_report` says what changed.

    Call it again after adding modules, such as LoRA adapters.
    """
    if not isinstance(model, nn.Module):
        raise LaunchTypeError(f"patch takes a torch.nn.Module, got {type(model).__name__}")
    from pypto_ops.patching.model import patch_model

    vars(model)["_pypto_report"] = patch_model(model)
    return model


def patch_report(model: nn.Module) -> PatchReport:
    """What `patch` replaced in this model, and what it left and why."""
    if "_pypto_report" not in vars(model):
        raise LaunchError(f"this {type(model).__name__} has not been given to pypto_ops.patch")
    return vars(model)["_pypto_report"]
