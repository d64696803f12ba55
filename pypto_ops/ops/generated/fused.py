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
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.kinds.base import Kind, Shape
from pypto_ops.generate.spec import (
    DTYPE_NAMES,
    DTYPES,
    PER_ROW,
    SCALAR,
    SYMBOLS,
    Input,
    Output,
    Spec,
)
from pypto_ops.generate.writer import write_module
from pypto_ops.planning.part import Part
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.runtime.plan import Plan
from pypto_ops.targets.cache import cache_key


@functools.cache
def _parse(text: str) -> Kind:
    return kind_of(Spec.from_text(text))


@functools.cache
def load_module(source: str) -> Any:
    """Imports generated source. Only the writer's own words are in it, whatever a spec holds."""
    name = f"pypto_generated_{cache_key(source)}"
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


@functools.cache
def _prepare(text: str) -> tuple[Any, Any]:
    """The kernel and its TilingData class."""
    kind = _parse(text)
    module = load_module(write_module(kind))
    return getattr(module, kind.name), module.Tiling


def constants_of(spec: Spec, sizes: Sequence[int]) -> list[Any]:
    """As the TilingData holds them: each symbol has its value, and each real is in fp32."""
    given = iter(sizes[sum(spec.ranks) :])
    numbers: list[Any] = [next(given) if x in SYMBOLS else x for x in spec.constants]
    return [
        x if spec.scalars[f"c{i}"] else terms.rounded(float(x), "fp32")
        for i, x in enumerate(numbers)
    ]


def _frames(args: Sequence[Tensor], sizes: Sequence[int], kind: Kind) -> list[Shape]:
    """The kernel's own shape, and then each view of it."""
    spec = kind.spec
    expected = [spec.product] * len(kind.operands) + [x.dtype for x in spec.inputs]
    if [DTYPE_NAMES.get(tensor.dtype) for tensor in args] != expected:
        raise LaunchError(f"this kernel takes {expected}, got {[tensor.dtype for tensor in args]}")
    if not args:
        raise LaunchError("this kernel has no input to give it a shape and a device")
    if len(sizes) != spec.size_count:
        raise LaunchError(f"this kernel takes {spec.size_count} sizes, got {len(sizes)}")
    if spec.product:
        a, b = args[:2]
        if a.dim() < 2 or not checks.same_shape((*a.shape[:-2], a.size(-1)), b.shape[:-1]):
            raise LaunchError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        if not checks.same_shape(b.shape, (other := args[len(kind.operands) - 1]).shape):
            raise LaunchError(f"b is {list(b.shape)}, so b1 cannot be {list(other.shape)}")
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
    frames = [own, *map(tuple, views)]
    spread = [frames[spec.tensors[name].frame] for name in spec.spread_inputs]
    if not all(x and x[-1] == own[-1] for x in (frames if spec.works_by_rows else spread)):
        raise LaunchError(f"this kernel needs rows of one length, got {list(map(list, frames))}")
    return frames


def _shape_in(frame: Shape, tensor: Input | Output) -> Shape:
    return (*frame[:-1], 1) if tensor.shape == PER_ROW else frame


def _outputs(args: Sequence[Tensor], sizes: Sequence[int], text: str) -> list[Tensor]:
    spec, frames = _parse(text).spec, _frames(args, sizes, _parse(text))
    return [
        torch.empty_permuted(
            _shape_in(frames[y.frame], y),
            spec.order or list(range(len(frames[y.frame]))),
            dtype=DTYPES[y.dtype],
            device=args[0].device,
        )
        for y in spec.outputs
    ]


def _plan(
    plan: Plan, outputs: Sequence[Tensor], args: Sequence[Tensor], sizes: Sequence[int], text: str
) -> None:
    kind, (kernel, tiling_class) = _parse(text), _prepare(text)
    if all(y.numel() == 0 for y in outputs):
        return
    frames, first = _frames(args, sizes, kind), len(kind.operands)
    constants = constants_of(kind.spec, sizes)
    given = [
        (_broadcast(x, frames[known.frame], known), known)
        for x, known in zip(args[first:], kind.spec.inputs, strict=True)
    ]
    # Work in the shape that leaves the fewest inputs to be copied.
    shape = max(
        (frame for frame in frames if kind.can_work_in(frames[0], frame)),
        key=lambda frame: sum(_has_view(x, _shape_in(frame, known)) for x, known in given),
    )
    inputs = [*args[:first], *(plan.reshape(x, _shape_in(shape, known)) for x, known in given)]
    pairs = zip(outputs, kind.spec.outputs, strict=True)
    outputs = [y.view(_shape_in(shape, known)) for y, known in pairs]
    for part in parts_of(kind, plan, shape, inputs, outputs):
        fields = (value for name, value in vars(part.tiling).items() if name != "strides")
        strides = part.tiling.strides[: kind.stride_count]
        tiling = tiling_class(*fields, strides, *constants)
        plan.launch(kernel, part.block_dim, part.key, *part.inputs, *part.outputs, tiling)


def parts_of(
    kind: Kind, plan: Plan, shape: Shape, inputs: list[Tensor], outputs: list[Tensor]
) -> list[Part]:
    """A planner copies an input that is not dense along the rows. So in place of a scalar, or of
    a product's per-row input, it is shown a tensor that is.
    """
    shown, first = list(inputs), len(kind.operands)
    for at, known in enumerate(kind.spec.inputs, first):
        x = inputs[at]
        if known.shape == SCALAR:
            if any(size > 1 and step for size, step in zip(x.shape, x.stride(), strict=True)):
                raise LaunchError(f"a scalar input is one number, got a tensor of {list(x.shape)}")
            order = list(kind.spec.order or range(len(shape)))
            shown[at] = torch.empty_permuted(shape, order, device="meta")
        elif known.shape == PER_ROW and kind.spec.product:
            shown[at] = torch.empty_strided(shape, (*x.stride()[:-1], 1), device="meta")

    def real(at: int, piece: Tensor) -> Tensor:
        if (x := inputs[at]) is shown[at]:
            return piece
        if kind.spec.inputs[at - first].shape == SCALAR:
            return x
        offset = x.storage_offset() + piece.storage_offset()
        return x.as_strided((*piece.shape[:-1], 1), piece.stride(), offset)

    parts = kind.parts(plan, shape, shown, outputs)
    return [part._replace(inputs=[real(*x) for x in enumerate(part.inputs)]) for part in parts]


def _broadcast(tensor: Tensor, frame: Shape, known: Input) -> Tensor:
    """Leading axes of size one may outnumber the frame's axes."""
    shape = _shape_in(frame, known)
    if known.shape == PER_ROW and tensor.dim() and tensor.size(-1) > 1 and tensor.stride(-1) == 0:
        tensor = tensor[..., :1]
    try:
        return tensor.expand((1,) * (tensor.dim() - len(shape)) + shape)
    except RuntimeError:
        raise LaunchError(f"cannot broadcast {list(tensor.shape)} to {list(shape)}") from None


def _has_view(tensor: Tensor, shape: Shape) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


define(Op("fused(Tensor[] args, SymInt[] sizes, str spec) -> Tensor[]", _outputs, _plan))
