"""Registers an op's record with PyTorch, as `torch.ops.pypto.<name>`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from pypto_ops._torch import (
    DisableAutocast,
    Info,
    any_requires_grad,
    make_autograd_impl,
    parse_schema,
    tree_leaves,
)
from pypto_ops.errors import LaunchError
from pypto_ops.registry import autocast, batching, calls, dtensor
from pypto_ops.registry.checks import refuse_tangents, require_untracked
from pypto_ops.registry.op import OPS, Op
from pypto_ops.runtime.call_site import MISS, CallSite
from pypto_ops.runtime.tensors import shared_device

_PLAIN_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU).add(torch.DispatchKey.AutogradCPU)
_library = torch.library.Library("pypto", "DEF")


def define(op: Op) -> None:
    schema = parse_schema(op.schema)
    if not op.composite and any(x.kwarg_only for x in schema.arguments):
        raise ValueError(f"{op.name} must be a composite to have keyword-only arguments")
    if any(x.alias_info for x in schema.returns):
        raise ValueError(f"{op.name} cannot return an argument: an in-place op returns ()")
    _library.define(op.schema, tags=(torch.Tag.pt2_compliant_tag,))
    OPS[op.name] = op
    if op.composite:
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _library.impl(op.name, _composite_kernel(op), key)
    else:
        _library.impl(op.name, calls.entry_point(op), "CompositeExplicitAutograd")
        _library.impl(op.name, _autograd_kernel(op), "Autograd", with_keyset=True)
        torch.library.register_fake(op.overload, _fake(op), lib=_library)
        if not op.written:  # samples would overwrite one another, so PyTorch refuses to batch it
            batching.register(_library, op.overload, op.vmap)
    if op.autocast:
        autocast.register(_library, op.overload, op.autocast)
    if op.sharding:
        dtensor.register(op.overload, op.sharding)


def _composite_kernel(op: Op) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        assert op.composite
        args = op.with_defaults(args)
        if keywords:
            args = tuple(map(keywords.get, op.argument_names, args))
        return op.composite(*args)

    return call


def _fake(op: Op) -> Callable[..., Any]:
    """One meta operand sends a call here, and that must not give an unwritten real tensor."""

    def fake(*args: Any) -> Any:
        assert op.outputs
        result = op.outputs(*op.with_defaults(args))
        operands = calls.named_tensors(op, args)
        # A CPU tensor with no axes goes along with a tensor on any device.
        placed = [x for x in operands.values() if x.dim() or x.device.type != "cpu"]
        if len({x.device for x in placed + tree_leaves(result) if x is not None}) > 1:
            shared_device(f"pypto.{op.name}", operands)
        return result

    return fake


def _autograd_kernel(op: Op) -> Callable[..., Any]:
    """Spares a plain call its second trip through the dispatcher, which is half of its cost."""

    def backward(ctx: Any, *grads: Any) -> Any:
        if op.backward is None:
            raise LaunchError(f"pypto::{op.name} has no derivative")
        with DisableAutocast():  # the forward pass has settled the dtypes
            return op.backward(ctx, *grads)

    with_autograd = make_autograd_impl(op.overload, Info(backward, op.save))
    is_grad_enabled, site = torch.is_grad_enabled, CallSite()

    def call(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents("a pypto op", args)
        if keys == _PLAIN_CPU_KEYS:
            if (result := site.run(*args)) is not MISS:
                return result
            if not (is_grad_enabled() and any_requires_grad(*args)):
                return calls.run(op, args, site)
        if op.written and is_grad_enabled():
            require_untracked(op.name, calls.named_tensors(op, args))
        return with_autograd(keys, *args)

    return call
