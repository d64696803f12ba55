"""`pypto_ops.custom_op`: a function that launches kernels becomes a torch op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from pypto_ops._torch import CustomOpDef, make_autograd_impl
from pypto_ops.errors import LaunchError
from pypto_ops.registry.checks import refuse_tangents
from pypto_ops.runtime.fingerprint import fingerprint
from pypto_ops.runtime.huawei_kernels import is_huaweis
from pypto_ops.runtime.kernel import Kernel
from pypto_ops.runtime.tensors import check_writable

_TAG = "+pypto-ops:"
# Each takes precedence over PyTorch's own kernel, which is registered for all devices at once.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1")
_defined: dict[str, CustomOpDef] = {}


def custom_op(
    name: str, *, mutates_args: Iterable[str] = ()
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Registers the decorated function as the op `name`, such as `"mylib::scale"`.

    The schema comes from the function's annotations. The function is also the op's fake
    implementation, because a launch on fake tensors does nothing. The result is PyTorch's own
    `CustomOpDef`: give it a backward pass with `register_autograd`.

    Args:
        name: `namespace::op`.
        mutates_args: The arguments that the kernels write to.
    """
    if not isinstance(name, str):
        raise TypeError('custom_op needs a name, as in @custom_op("mylib::scale")')

    def define(body: Callable[..., Any]) -> CustomOpDef:
        if isinstance(body, Kernel) or is_huaweis(body):
            raise TypeError("custom_op decorates a function that launches a kernel, not the kernel")
        op = torch.library.custom_op(name, body, mutates_args=mutates_args)
        register_fake = op.register_fake
        op.register_fake = lambda fake: register_fake(_tagging(fake))  # type: ignore[method-assign]
        op.register_fake(body)
        _refuse_wrong_derivatives(op)
        _defined[name] = op
        return op

    return define


def _refuse_wrong_derivatives(op: CustomOpDef) -> None:
    """PyTorch drops tangents, and differentiates as if no tracked tensor had been written."""
    with_autograd = make_autograd_impl(op._opoverload, op)
    arguments = enumerate(op._opoverload._schema.arguments)
    written = {at: x.name for at, x in arguments if x.alias_info and x.alias_info.is_write}

    def call(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        for at, name in written.items():
            value = args[at] if at < len(args) else None
            for tensor in value if isinstance(value, list) else [value]:
                try:
                    if tensor is not None:
                        check_writable(tensor)
                except LaunchError as error:
                    raise LaunchError(f"{op._qualname}: argument {name}: {error}") from None
        if forward_ad._current_level >= 0:
            refuse_tangents(op._qualname, args)
        return with_autograd(keys, *args, **kwargs)

    for key in _AUTOGRAD_KEYS:
        op._lib.impl(op._name, call, key, with_keyset=True)


def _tagging(fake: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's caches know an op only by name, and would outlive an edit to its fake or backward.

    A fake runs while a graph is traced, and so before any cache is asked for that graph.
    """

    @functools.wraps(fake)
    def call(*args: Any, **kwargs: Any) -> Any:
        config = torch.compiler.config
        users_tag = config.cache_key_tag.partition(_TAG)[0]
        config.cache_key_tag = users_tag + _TAG + fingerprint(_traced_parts())
        return fake(*args, **kwargs)

    return call


def _traced_parts() -> list[Any]:
    """Of every op, since one may appear only in the backward pass of another."""
    return [
        (name, op._schema, op._abstract_fn, op._setup_context_fn, op._backward_fn, op._vmap_fn)
        for name, op in sorted(_defined.items())
    ]
