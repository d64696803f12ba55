"""`torch.ops.pypto.fused`: the one op behind every generated kernel.

Its spec is all that is needed to write the kernel again. So a graph from Inductor's cache, or from
an exported program, runs in a process where the fusion pass never has.
"""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.inductor.spec import DTYPE_NAMES, Spec
from pypto_ops.inductor.writer import write_module
from pypto_ops.ops import library
from pypto_ops.ops.gemm_plan import GemmLaunch, plan_gemm
from pypto_ops.targets.cache import cache_key

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_parse = functools.cache(Spec.from_text)


@functools.cache
def _load(source: str) -> Any:
    """Imports generated source. Only the writer's own words are in it, whatever a spec holds."""
    name = f"pypto_generated_{cache_key(source)}"
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


@functools.cache
def _module_for(text: str) -> Any:
    return _load(write_module(_parse(text)))


def _allocate(args: Sequence[Tensor], shape: Sequence[int], spec: str) -> list[Tensor]:
    parsed = _parse(spec)
    expected = [parsed.dtype, parsed.dtype, *(x.dtype for x in parsed.inputs)]
    if [DTYPE_NAMES.get(tensor.dtype) for tensor in args] != expected:
        raise LaunchError(f"this kernel takes {expected}, got {[tensor.dtype for tensor in args]}")
    a, b = args[:2]
    if a.dim() < 2 or not library.same_shape((*a.shape[:-2], a.size(-1)), b.shape[:-1]):
        raise LaunchError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    return [a.new_empty((*a.shape[:-1], b.size(-1)), dtype=_DTYPES[parsed.result_dtype])]


def plan(
    args: Sequence[Tensor], shape: Sequence[int], spec: str, out: Tensor
) -> Iterator[tuple[GemmLaunch, Any]]:
    """The launches of a call, each with its TilingData."""
    parsed, tiling_class = _parse(spec), _module_for(spec).Tiling
    a, b, *extras = args
    viewed = out.view(shape) if any(x.is_viewed for x in parsed.inputs) else out
    # If the view only splits the batch, as attention's does, the kernel can work in its shape.
    only_splits_batch = a.dim() > 2 and viewed.shape[-2:] == out.shape[-2:]
    result = viewed if only_splits_batch else out
    if only_splits_batch:
        a, b = (x.reshape(*result.shape[:-2], *x.shape[-2:]) for x in (a, b))
    extras = [
        _broadcast(extra, viewed if declared.is_viewed else out).reshape(result.shape)
        for extra, declared in zip(extras, parsed.inputs, strict=True)
    ]
    for launch in plan_gemm(a, b, extras, [result]):
        yield launch, tiling_class(*launch.tiling, *parsed.constants)


def _broadcast(tensor: Tensor, like: Tensor) -> Tensor:
    """Leading axes of size one may outnumber the axes of `like`."""
    return tensor.expand((1,) * (tensor.dim() - like.dim()) + like.shape)


def _run(args: Sequence[Tensor], shape: Sequence[int], spec: str) -> list[Tensor]:
    outputs = _allocate(args, shape, spec)
    kernel = _module_for(spec).fused_matmul
    for launch, tiling in plan(args, shape, spec, outputs[0]):
        key = launch.key | {"Split": 1} if _parse(spec).steps else launch.key
        kernel[None, launch.block_dim, key](*launch.inputs, *launch.outputs, tiling)
    return outputs


library.define("fused(Tensor[] args, SymInt[] shape, str spec) -> Tensor[]", _run, _allocate)
