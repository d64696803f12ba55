"""The activations of `linear`, and the private op that carries a gradient through one."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.common import activations
from pypto_ops.kernels.pointwise.activation_backward import activation_backward as kernel
from pypto_ops.planning.elementwise import plan_elementwise
from pypto_ops.registry import library

_CODES = {
    "none": activations.NONE,
    "relu": activations.RELU,
    "gelu": activations.GELU,
    "gelu_tanh": activations.GELU_TANH,
    "silu": activations.SILU,
}


def activation_code(name: str) -> int:
    if name not in _CODES:
        raise LaunchError(f"activation must be one of {', '.join(_CODES)}; got {name!r}")
    return _CODES[name]


def _allocate(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    library.require_one_float_dtype("_activation_backward", grad=grad, x=x)
    return torch.empty_like(x)


def _run(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    out = _allocate(grad, x, activation)
    for launch in plan_elementwise([x, grad], [out]):
        key = launch.key | {"Activation": activation_code(activation)}
        kernel[None, launch.block_dim, key, library.kernel_dtypes(out=out)](
            *launch.inputs, *launch.outputs, launch.tiling
        )
    return out


library.define(
    "_activation_backward(Tensor grad, Tensor x, str activation) -> Tensor", _run, _allocate
)
