"""`torch.ops.pypto.fused`: the one op behind every generated kernel.

Its spec is all that is needed to write the kernel again. So a graph from Inductor's cache, or from
an exported program, runs in a process where the fusion pass never has.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import infer_size
from pypto_ops.errors import LaunchError
from pypto_ops.generate import terms
from pypto_ops.generate.spec import DTYPE_NAMES, DTYPES, Spec
from pypto_ops.generate.writer import kernel_name, stride_count, write_module
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.planning.gemm import gemm_parts
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.runtime.plan import Plan
from pypto_ops.targets.cache import cache_key

Shape = tuple[int, ...]
# Cutting a product's rows into shorter runs than this costs more than copying an input.
_MIN_ROWS = 64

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
def _prepare(text: str) -> tuple[Any, Any, list[Any]]:
    """The kernel, its TilingData class, and its constants in fp32."""
    spec = _parse(text)
    module = _load(write_module(spec))
    constants = [terms.rounded(constant, "fp32") for constant in spec.constants]
    return getattr(module, kernel_name(spec)), module.Tiling, constants


def _frames(args: Sequence[Tensor], sizes: Sequence[int], spec: Spec) -> list[Shape]:
    """The kernel's own shape, and then each view of it."""
    expected = [spec.product] * 2 * bool(spec.product) + [x.dtype for x in spec.inputs]
    if [DTYPE_NAMES.get(tensor.dtype) for tensor in args] != expected:
        raise LaunchError(f"this kernel takes {expected}, got {[tensor.dtype for tensor in args]}")
    if len(sizes) != sum(spec.ranks):
        raise LaunchError(f"this kernel takes {sum(spec.ranks)} sizes, got {len(sizes)}")
    if spec.product:
        a, b = args[:2]
        if a.dim() < 2 or not checks.same_shape((*a.shape[:-2], a.size(-1)), b.shape[:-1]):
            raise LaunchError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        own = (*a.shape[:-1], b.size(-1))
    else:
        shapes = (x.shape for x, known in zip(args, spec.inputs, strict=True) if known.frame == 0)
        own = tuple(checks.broadcast_shapes("fused", *shapes))
    if spec.order and len(spec.order) != len(own):
        raise LaunchError(f"this kernel's outputs have {len(spec.order)} axes, got {list(own)}")
    rest = iter(sizes)
    try:
        views = [infer_size(list(itertools.islice(rest, n)), math.prod(own)) for n in spec.ranks]
    except RuntimeError as error:
        raise LaunchError(f"cannot view this kernel's result of {list(own)}: {error}") from None
    return [own, *views]


def _outputs(args: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    spec = _parse(text)
    frames = _frames(args, sizes, spec)
    return [
        torch.empty_permuted(
            frames[y.frame],
            spec.order or list(range(len(frames[y.frame]))),
            dtype=DTYPES[y.dtype],
            device=args[0].device,
        )
        for y in spec.outputs
    ]


def _plan(
    plan: Plan, outputs: Sequence[Tensor], args: Sequence[Tensor], sizes: Sequence[int], text: str
) -> None:
    spec, (kernel, tiling_class, constants) = _parse(text), _prepare(text)
    if outputs[0].numel() == 0:
        return
    frames = _frames(args, sizes, spec)
    first = 2 if spec.product else 0
    inputs = [
        _broadcast(x, frames[known.frame])
        for x, known in zip(args[first:], spec.inputs, strict=True)
    ]
    # Work in the shape that leaves the fewest inputs to be copied.
    usable = [x for x in frames if not spec.product or _keeps_product(frames[0], x)]
    shape = max(usable, key=lambda frame: sum(_has_view(x, frame) for x in inputs))
    inputs, outputs = [plan.reshape(x, shape) for x in inputs], [y.view(shape) for y in outputs]
    if spec.product:
        a, b = plan.reshape(args[0], (*shape[:-1], args[0].size(-1))), args[1]
        b = b if b.dim() == 2 else plan.reshape(b, (*shape[:-2], *b.shape[-2:]))
        parts = gemm_parts(plan, a, b, inputs, outputs, vector_ops=spec.vector_ops)
    else:
        parts = elementwise_parts(plan, inputs, outputs)
    for part in parts:
        *fields, steps = vars(part.tiling).values()
        tiling = tiling_class(*fields, steps[: stride_count(spec)], *constants)
        plan.launch(kernel, part.block_dim, part.key, *part.inputs, *part.outputs, tiling)


def _broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    """Leading axes of size one may outnumber the axes of `shape`."""
    try:
        return tensor.expand((1,) * (tensor.dim() - len(shape)) + shape)
    except RuntimeError:
        raise LaunchError(f"cannot broadcast {list(tensor.shape)} to {list(shape)}") from None


def _keeps_product(own: Shape, view: Shape) -> bool:
    """Whether a view is itself a batch of products: it splits the batch, or the rows of one."""
    if view[-2:] == own[-2:]:
        return True
    return len(own) == 2 and len(view) > 2 and view[-1] == own[-1] and view[-2] >= _MIN_ROWS


def _has_view(tensor: Tensor, shape: Shape) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


define(Op("fused(Tensor[] args, SymInt[] sizes, str spec) -> Tensor[]", _outputs, _plan))
