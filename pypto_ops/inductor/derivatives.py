"""Gives a compiled graph the derivatives that AOTAutograd lacks, by running the original graph.

AOTAutograd silently drops the tangents of forward mode, and refuses double backward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from pypto_ops._torch import backward_retains_graph
from pypto_ops.errors import LaunchError
from pypto_ops.inductor.graph.nodes import DEVICES

Function = Callable[..., Any]
Grads = tuple[Tensor | None, ...]


def with_all_derivatives(compiled: Function, original: Function, is_training: bool) -> Function:
    autocast = {x: torch.get_autocast_dtype(x) for x in _devices() if torch.is_autocast_enabled(x)}

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            return original(*args)
        if not is_training:
            return compiled(*args)
        rerun = _Rerun(original, autocast, args)
        outputs = compiled(*args)
        if node := _backward_node(outputs, args):
            # No saved tensor is donated, but AOTAutograd needs an empty list here to know that.
            node._forward_cls.metadata.bw_donated_idxs = []
            rerun.attach(node, outputs)
        return outputs

    return run


class _Save(torch.autograd.Function):
    """Saves tensors through autograd, so that checkpointing and offloading apply to them."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


class _Refuse(torch.autograd.Function):
    """Makes a gradient depend on `sources`, so that its derivative raises and is not zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise LaunchError(
            "this compiled graph has no second derivative, because it draws random numbers, "
            "its inputs were changed in place, or its results are views of one another"
        )


class _Rerun:
    """Under `create_graph`, replaces a compiled backward pass's gradients by eager's."""

    def __init__(self, original: Function, autocast: dict[str, torch.dtype], args: Sequence[Any]):
        self._original, self._autocast = original, autocast
        self._versions = _versions(args)
        self._activations = [i for i, x in enumerate(args) if getattr(x, "grad_fn", None)]
        self._args = list(args)
        if self._activations:
            self._args.append(_Save.apply(*(args[i] for i in self._activations)))
            for i in self._activations:
                self._args[i] = None

    def attach(self, node: Any, outputs: Sequence[Any]) -> None:
        self._edges = node.next_functions
        self._places = {
            x.output_nr: i for i, x in enumerate(outputs) if getattr(x, "grad_fn", None) is node
        }
        node.register_hook(self._hook)

    def _hook(self, grads: Grads, output_grads: Grads) -> Grads | None:
        if torch.compiler.is_compiling():  # by compiled autograd
            return None
        result = None
        if torch.is_grad_enabled():
            sources = list(filter(_requires_grad, (*self._args, *output_grads)))
            result = self._differentiate(grads, output_grads) or tuple(
                None if x is None else _Refuse.apply(x, *sources) for x in grads
            )
        if not backward_retains_graph():
            self._args = []
        return result

    def _inputs(self) -> list[Any] | None:
        """The forward pass's arguments, or None if one has since been changed in place."""
        args = self._args.copy()
        if not args or _versions(args[: -1 if self._activations else None]) != self._versions:
            return None
        try:
            saved = args.pop().grad_fn.saved_tensors if self._activations else ()
        except RuntimeError:
            return None
        for i, x in zip(self._activations, saved, strict=True):
            args[i] = x
        return args

    def _differentiate(self, grads: Grads, output_grads: Grads) -> Grads | None:
        given = {number: grad for number, grad in enumerate(output_grads) if grad is not None}
        if not given or not given.keys() <= self._places.keys() or not (args := self._inputs()):
            return None
        # Views, so that a gradient stops here even if one input was computed from another.
        views = [x.view_as(x) if _requires_grad(x) else x for x in args]
        by_edge = {
            get_gradient_edge(x)[:2]: view
            for x, view in zip(args, views, strict=True)
            if _requires_grad(x)
        }
        wanted = {i: by_edge.get(self._edges[i]) for i, x in enumerate(grads) if x is not None}
        if any(x is None for x in wanted.values()) or (outputs := self._forward(views)) is None:
            return None
        found = torch.autograd.grad(
            [outputs[self._places[number]] for number in given],
            list(wanted.values()),  # type: ignore[arg-type]
            list(given.values()),
            create_graph=True,
            materialize_grads=True,
        )
        by_position = dict(zip(wanted, found, strict=True))
        return tuple(by_position.get(i) for i in range(len(grads)))

    def _forward(self, args: list[Any]) -> Any:
        """Runs the original graph. None if it draws random numbers, which a rerun cannot repeat."""
        devices = {x.device for x in args if isinstance(x, Tensor)}
        before = _random_states(devices)
        with contextlib.ExitStack() as stack:
            for device in _devices():
                dtype = self._autocast.get(device)
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            outputs = self._original(*args)
        return outputs if all(map(torch.equal, before, _random_states(devices))) else None


def _backward_node(outputs: Sequence[Any], args: Sequence[Any]) -> Any:
    """The node that this call added to autograd's graph, if it made an output or its base."""
    for x in _with_bases(outputs):
        function = getattr(x.grad_fn, "_forward_cls", None)
        if hasattr(function, "_aot_id") and not any(x is arg for arg in _with_bases(args)):
            return x.grad_fn
    return None


def _with_bases(values: Sequence[Any]) -> list[Tensor]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    return tensors + [x._base for x in tensors if x._base is not None]


def _devices() -> list[str]:
    return [device for device in DEVICES if hasattr(torch, device)]


def _random_states(devices: set[torch.device]) -> list[Tensor]:
    others = [torch.get_device_module(x).get_rng_state(x) for x in devices if x.type != "cpu"]
    return [torch.get_rng_state(), *others]


def _versions(args: Sequence[Any]) -> list[int]:
    """The version counters of the leaf tensors. `_Save` checks those of the other tensors."""
    leaves = (x for x in args if isinstance(x, Tensor) and x.is_leaf)
    return [x._version for x in leaves if not x.is_inference()]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
