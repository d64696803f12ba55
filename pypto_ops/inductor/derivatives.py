"""Gives a compiled graph the derivatives that AOTAutograd lacks, by running the original graph.

It drops the tangents of forward mode without a word, and refuses a second backward pass.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from pypto_ops.inductor.nodes import DEVICES

Function = Callable[..., Any]
Grads = tuple[Tensor | None, ...]


def with_all_derivatives(compiled: Function, original: Function, is_training: bool) -> Function:
    autocast = {x: torch.get_autocast_dtype(x) for x in _devices() if torch.is_autocast_enabled(x)}

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tree_leaves(args))):
            return original(*args)
        if not is_training:
            return compiled(*args)
        versions = _versions(args)
        outputs = compiled(*args)
        if node := _backward_node(outputs, args):
            # No saved tensor is donated, but AOTAutograd believes that only of an empty list.
            node._forward_cls.metadata.bw_donated_idxs = []
            node.register_hook(_Rerun(original, autocast, args, versions, outputs, node).hook)
        return outputs

    return run


class _Rerun:
    """Under `create_graph`, replaces a compiled backward pass's gradients by eager's.

    That needs the inputs as they were, and a graph that draws no random numbers. Otherwise the
    compiled gradients stand, and differentiating them raises AOTAutograd's error.
    """

    def __init__(
        self,
        original: Function,
        autocast: dict[str, torch.dtype],
        args: Sequence[Any],
        versions: list[int],
        outputs: Sequence[Any],
        node: Any,
    ):
        self._original, self._autocast, self._versions = original, autocast, versions
        # Holding an activation would keep memory that the compiled graph has chosen to free.
        self._args: list[Any] | None = [
            weakref.ref(x) if isinstance(x, Tensor) and not x.is_leaf else x for x in args
        ]
        self._edges = node.next_functions
        self._places = {
            x.output_nr: i
            for i, x in enumerate(outputs)
            if isinstance(x, Tensor) and x.grad_fn is node
        }

    def hook(self, grads: Grads, output_grads: Grads) -> Grads | None:
        if torch.compiler.is_compiling():  # by compiled autograd
            return None
        result = self._differentiate(grads, output_grads) if torch.is_grad_enabled() else None
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._args = None
        return result

    def _differentiate(self, grads: Grads, output_grads: Grads) -> Grads | None:
        args = [x() if isinstance(x, weakref.ref) else x for x in self._args or [None]]
        given = {number: grad for number, grad in enumerate(output_grads) if grad is not None}
        if any(x is None for x in args) or _versions(args) != self._versions:
            return None
        if not given or not given.keys() <= self._places.keys():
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
        """None if that draws random numbers, which would not be those of the first run."""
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
    """The node that this call added to autograd's graph, if an output leads straight to it."""
    for x in outputs:
        function = getattr(getattr(x, "grad_fn", None), "_forward_cls", None)
        if hasattr(function, "_aot_id") and not any(x is arg for arg in args):
            return x.grad_fn
    return None


def _devices() -> list[str]:
    return [device for device in DEVICES if hasattr(torch, device)]


def _random_states(devices: set[torch.device]) -> list[Tensor]:
    others = [torch.get_device_module(x).get_rng_state(x) for x in devices if x.type != "cpu"]
    return [torch.get_rng_state(), *others]


def _versions(args: Sequence[Any]) -> list[int]:
    return [x._version for x in args if isinstance(x, Tensor) and not x.is_inference()]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
