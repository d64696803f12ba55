"""Runs a generated kernel on CPU tensors, through Triton's interpreter. It is for tests: slow.

The source is the one that a GPU gets. What the interpreter lacks or gets wrong is patched for the
length of a launch, so kernels can also be compiled in the same process.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter, jit

from pypto_ops.errors import LaunchError
from pypto_ops.targets.triton import prelude

_FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}
_REDUCTIONS = {prelude.plus: np.sum, prelude.larger: np.max, prelude.smaller: np.min}
_patch_tensor, _dot = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot
# Each access, with the places of its pointers and its mask among its arguments.
_ACCESSES = (
    ("create_masked_load", 0, 1),
    ("create_masked_store", 0, 2),
    ("create_atomic_rmw", 1, 3),
)
_one_at_a_time = threading.Lock()


def _convert_float(data: Any, source: Any, to: Any, rounding: Any) -> Any:
    """Replaces the interpreter's conversion, which does not round to nearest."""
    raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    converted = raw.view(_FLOATS[source]).float().to(_FLOATS[to]).view(torch.uint8).numpy()
    return converted.view(f"uint{to.primitive_bitwidth}").reshape(data.shape)


def _widening_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    """Replaces the interpreter's `dot`, which multiplies the bits of a bf16 as an integer."""
    if a.dtype.is_bf16():
        a, b = (builder.cast_impl(x, tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)


def _patch_index(tensor: Any, *rest: Any) -> None:
    """Lets a one-item array serve as an index, which numpy 2.4 and later refuse."""
    _patch_tensor(tensor, *rest)
    tensor.__index__ = lambda self: self.handle.data.item()


def _reduce(reduction: Any, inputs: Any) -> Any:
    """Replaces the interpreter's reduction, which calls our function once for each element."""
    return reduction.min_max(inputs[0], _REDUCTIONS[reduction.combine_fn])


def _call(function: Any, *args: Any) -> Any:
    return function.fn(*args)


_PATCHES = (
    (interpreter, "_convert_float", _convert_float),
    (interpreter, "_patch_lang_tensor", _patch_index),
    (interpreter.InterpreterBuilder, "create_dot", _widening_dot),
    (interpreter.ReduceOps, "apply_impl", _reduce),
    (interpreter.InterpretedFunction, "__call__", _call),
    (jit.JITFunction, "__call__", _call),
    (libdevice, "exp", lambda x: tl.exp(x)),
)


def _checked(name: str, pointers_at: int, mask_at: int, args: Sequence[Any]) -> tuple[Any, ...]:
    """A patch that keeps one kind of access inside an allocation, which Triton does not."""
    storages = [x.untyped_storage() for x in args if isinstance(x, torch.Tensor)]
    spans = [(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages]
    access = getattr(interpreter.InterpreterBuilder, name)

    def checked(builder: Any, *operands: Any) -> Any:
        pointers = operands[pointers_at]
        used = pointers.data[operands[mask_at].data]
        if used.size:
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            low, high = int(used.min()), int(used.max()) + size
            if not any(start <= low and high <= end for start, end in spans):
                raise LaunchError("an access lies outside its tensor. The sim target tells where")
        return access(builder, *operands)

    return interpreter.InterpreterBuilder, name, checked


def interpret(function: Any, block_dim: int, args: Sequence[Any]) -> None:
    # The interpreter writes every argument back, which autograd must not take for a change.
    args = [x.data if isinstance(x, torch.Tensor) else x for x in args]
    with _one_at_a_time, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for patch in (*_PATCHES, *(_checked(*access, args) for access in _ACCESSES)):
            stack.enter_context(mock.patch.object(*patch))
        try:
            interpreter.InterpretedFunction(function.fn)[(block_dim,)](*args)
        except interpreter.InterpreterError as error:
            raise LaunchError(f"{function.fn.__name__}: {error.__cause__}") from error
