"""Compares one call on the NPU with the same call on `sim`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import pypto_ops
from pypto_ops.ops.quantize import from_fp4
from pypto_ops.planning.quantized import FP4
from pypto_ops.registry.samples import Operand, Sample

# The two sum in different orders and approximate exp differently, so last places differ.
_LAST_PLACES = {torch.float32: 64, torch.float16: 2, torch.bfloat16: 2}


def problems(samples: Sequence[Sample]) -> Iterator[str]:
    """One for each call, which is empty if the call matched."""
    for sample in samples:
        try:
            with pypto_ops.target("sim"):
                expected = sample.run()
            with pypto_ops.target("ascend"):
                actual = [_moved(x, "cpu") for x in sample.run(lambda x: _moved(x, "npu"))]
        except (pypto_ops.PyptoError, RuntimeError) as error:  # torch_npu raises the second
            yield f"{type(error).__name__}: {error}"
        else:
            yield mismatch(sample, actual, expected)


def mismatch(sample: Sample, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    dtypes = {x.dtype for x in (*sample.args, *expected) if isinstance(x, Operand | Tensor)}
    limit = max(torch.finfo(d).eps * _LAST_PLACES[d] for d in dtypes if d in _LAST_PLACES)
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = (_as_doubles(x) for x in pair)
        overflows_alike = (ours == theirs) & theirs.isinf()
        ours, theirs = (x.masked_fill(overflows_alike, 0) for x in (ours, theirs))
        distance, size = (ours - theirs).norm(), theirs.norm()
        if not (distance.isfinite() and distance <= limit * size):
            return (
                f"result {position} is off by {distance / size:.1e} of its norm, over {limit:.1e}. "
                + _first_wrong(ours, theirs, limit)
            )
    return ""


def _moved(tensor: Tensor, device: str) -> Tensor:
    """PyTorch cannot copy fp4 in every layout and mode, so that travels as bytes."""
    return (
        tensor.view(torch.uint8).to(device).view(FP4) if tensor.dtype is FP4 else tensor.to(device)
    )


def _as_doubles(tensor: Tensor) -> Tensor:
    return from_fp4(tensor, torch.float64) if tensor.dtype is FP4 else tensor.double()


def _first_wrong(actual: Tensor, expected: Tensor, limit: float) -> str:
    """An element may be off by `limit` of its own size, or of the usual size if that is more."""
    allowed = limit * expected.abs().clamp(min=expected.square().mean().sqrt())
    error = (actual - expected).abs()
    wrong = ~(error <= allowed)
    index = tuple((wrong if wrong.any() else error == error.max()).nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. "
        f"The first, at {list(index)}, is {actual[index]:.8g} and not {expected[index]:.8g}"
    )
