"""Gated MLPs. Their layers are still called as modules, so adapters and hooks keep working."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from pypto_ops.patching.classes import Mixin, add_mixin
from pypto_ops.patching.operands import suit
from pypto_ops.patching.probes import agree, attempt, bare_copy, probing
from pypto_ops.patching.report import Left

ops = torch.ops.pypto
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "none": F.gelu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
}


class _Wiring(NamedTuple):
    """The names of the children. If `gate` is `up`, that layer gives both halves."""

    gate: str
    up: str
    down: str
    activation: str  # one of `_ACTIVATIONS`
    child: str | None  # the name of the module that computes it, if one does
    activation_module: Any


class GatedMlp(Mixin):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        wiring: Any = getattr(self, "_pypto_wiring", None)
        is_as_traced = wiring and self._modules.get(wiring.child) is wiring.activation_module
        if kwargs or len(args) != 1 or not is_as_traced:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        gate = getattr(self, wiring.gate)(*args)
        if wiring.gate == wiring.up:
            gate, up = gate.chunk(2, -1)
        else:
            up = getattr(self, wiring.up)(*args)
        return getattr(self, wiring.down)(gated(gate, up, wiring.activation))


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if not suit(gate, up):
        return _ACTIVATIONS[activation](gate) * up
    if activation == "silu":
        return ops.swiglu.default(gate, up)
    return ops.geglu.default(gate, up, activation)


def activation_name(activation: Any) -> str | None:
    """Which of the activations that the ops have this module or function computes."""
    if isinstance(activation, nn.Module) and activation.state_dict():
        return None
    with probing():
        inputs = [scale * torch.randn(200) for scale in (1, 5, 1e4)]
        results = [attempt(activation, x.clone()) for x in inputs]
        for name, function in _ACTIVATIONS.items():
            if all(agree(y, function(x)) for x, y in zip(inputs, results, strict=True)):
                return name
    return None


def gated_op(activation: str) -> str:
    return "swiglu" if activation == "silu" else "geglu"


def patch_mlp(module: nn.Module) -> list[str]:
    """An MLP is a module whose children are two or three linear layers, and their helpers."""
    children = list(module.children())
    layers = [x for x in children if hasattr(x, "in_features")]
    if "Attention" in type(module).__name__:
        return []
    if len(layers) not in (2, 3) or any(x.state_dict() for x in children if x not in layers):
        return []
    with probing():
        wirings = [attempt(_trace, module, training) for training in (False, True)]
    if wirings[0] is None or wirings[0] != wirings[1]:
        raise Left("it is not `down(activation(gate(x)) * up(x))` with SiLU or GELU")
    add_mixin(module, GatedMlp)
    vars(module)["_pypto_wiring"] = wirings[0]
    return [gated_op(wirings[0].activation)]


def _trace(module: nn.Module, training: bool) -> _Wiring | None:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def call(name: str, *args: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, {})

    children = {name: functools.partial(call, name) for name in module._modules}
    bare = bare_copy(module, _modules=children, training=training)
    x = graph.placeholder("x")
    down = type(bare).forward(bare, fx.Proxy(x, tracer)).node
    (product,) = down.args
    if down.op != "call_module" or product.target not in (operator.mul, torch.mul):
        return None
    for activated, up in (product.args, product.args[::-1]):
        is_module = activated.op == "call_module"
        function = getattr(module, activated.target) if is_module else activated.target
        if len(activated.args) != 1 or hasattr(function, "in_features"):
            continue
        layers = _projections(x, activated.args[0], up, len(graph.nodes))
        function = function if is_module else functools.partial(function, **activated.kwargs)
        if layers and (name := activation_name(function)):
            child = (activated.target, function) if is_module else (None, None)
            return _Wiring(*layers, down.target, name, *child)
    return None


def _projections(x: fx.Node, gate: Any, up: Any, node_count: int) -> tuple[str, str] | None:
    """The count shows that the graph does nothing else."""

    def is_layer(node: Any) -> bool:
        return node.op == "call_module" and node.args == (x,)

    if is_layer(gate) and is_layer(up) and gate.target != up.target and node_count == 6:
        return gate.target, up.target
    if not (gate.target is up.target is operator.getitem and node_count == 8):
        return None
    halves = gate.args[0]
    both, how = halves.args[0], [*halves.args[1:], *halves.kwargs.values()]
    is_split = halves.target in ("chunk", torch.chunk) and how == [2, -1]
    is_in_order = (gate.args, up.args) == ((halves, 0), (halves, 1))
    return (both.target, both.target) if is_split and is_in_order and is_layer(both) else None
