"""The activations of `linear`, and the private op that carries a gradient through one."""

from __future__ import annotations

from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.common import activations
from pypto_ops.kernels.pointwise.activation_backward import activation_backward as kernel
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.registry import checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.runtime.plan import Plan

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


def _outputs(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    checks.require_one_float_dtype("_activation_backward", grad=grad, x=x)
    return checks.empty_like(x, x.dtype, x.device)


def _plan(plan: Plan, out: Tensor, grad: Tensor, x: Tensor, activation: str) -> None:
    for part in elementwise_parts(plan, [x, grad], [out]):
        key = part.key | {"Activation": activation_code(activation)}
        plan.launch(kernel, part.block_dim, key, *part.inputs, *part.outputs, part.tiling)


define(
    Op(
        "_activation_backward(Tensor grad, Tensor x, str activation) -> Tensor",
        _outputs,
        _plan,
        sharding=sharding.elementwise,
    )
)
