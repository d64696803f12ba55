"""PyTorch's tracers record only ops, so a graph would silently lack a launch that is not in one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from pypto_ops._torch import (
    DispatchModeKey,
    dispatch_mode_count,
    eval_frame,
    get_dispatch_mode,
    is_dispatch_key_included,
    is_jit_tracing,
)

NEEDS_AN_OP = (
    "PyTorch is tracing this launch, and cannot put it in a graph. Wrap the function that launches "
    "the kernel in @pypto_ops.custom_op, and call that op, in a backward formula too"
)

_FAKE, _PROXY = DispatchModeKey.FAKE, DispatchModeKey.PROXY
_PRE_DISPATCH = torch.DispatchKey.PreDispatch
_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_faking() -> bool:
    """Whether PyTorch is only working out shapes, as when it runs an op's fake implementation."""
    return dispatch_mode_count() > 0 and get_dispatch_mode(_FAKE) is not None


def is_recording() -> bool:
    """Whether a graph is being built. A tracer stands aside while an op's own code runs."""
    if dispatch_mode_count() and get_dispatch_mode(_PROXY) is not None:
        return True
    is_exporting = is_dispatch_key_included(_PRE_DISPATCH)
    return (is_exporting and get_proxy_mode() is not None) or is_jit_tracing()


def skipped_by_dynamo(function: _Function) -> _Function:
    """After a graph break, Dynamo would go on to compile our own code.

    Unlike `torch.compiler.disable`, this costs a call nothing, and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
