"""Small calls of the library's ops that, between them, launch each variant of its kernels.

They cover the three float dtypes, every option, and fp32 parameters beside 16-bit activations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.ops.quant_matmul import OPERAND_DTYPES
from pypto_ops.runtime.emit import Variant, rehearsal

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WITH_PARAMETERS = [(x, p) for x in _FLOATS for p in dict.fromkeys((x, torch.float32))]
_BOTH = (False, True)
# Just under each power of two, so that each width of chunk is chosen and has a tail.
_WIDTHS = (*(2**n - 6 for n in range(5, 13)), 9000)


@dataclass(frozen=True)
class Operand:
    """A tensor that has not been made yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}{' by columns' * self.transposed}"

    def make(self, generator: torch.Generator) -> Tensor:
        values = torch.randn(self.shape, generator=generator)
        if not self.dtype.is_floating_point:
            values = values > -1 if self.dtype is torch.bool else (32 * values).clamp(-128, 127)
        values = values.to(self.dtype)
        return values.mT.contiguous().mT if self.transposed else values


@dataclass(frozen=True)
class Sample:
    op: str
    args: tuple[Any, ...]
    trained: int  # how many of the leading arguments need gradients

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))}), {self.trained} trained"

    def run(self, move: Callable[[Tensor], Tensor] = Tensor.cpu, op: Any = None) -> list[Tensor]:
        """The results and then the gradients, from the same values every time."""
        generator = torch.Generator().manual_seed(0)
        args = [move(x.make(generator)) if isinstance(x, Operand) else x for x in self.args]
        tensors = [x for x in args[: self.trained] if isinstance(x, Tensor)]
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        result = (op or getattr(torch.ops.pypto, self.op))(*args)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not leaves:
            return outputs
        # These are exact in any dtype, so that a run in higher precision sees the same ones.
        steps = [torch.randint(-16, 17, y.shape, generator=generator) / 8 for y in outputs]
        grads = [step.to(y) for step, y in zip(steps, outputs, strict=True)]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def _add() -> Iterator[tuple[Any, ...]]:
    for x, y, width, alpha in product(_FLOATS, _FLOATS, _WIDTHS, (1, 0.5)):
        yield Operand((5, width), x), Operand((width,), y), alpha


def _matmul() -> Iterator[tuple[Any, ...]]:
    for dtype, a, b in product(_FLOATS, _BOTH, _BOTH):
        yield Operand((2, 45, 300), dtype, a), Operand((2, 300, 70), dtype, b)


def _linear() -> Iterator[tuple[Any, ...]]:
    activations = ("none", "relu", "gelu", "gelu_tanh", "silu")
    for dtype, activation in product(_FLOATS, activations):
        biases, residuals = ((None, Operand(shape, dtype)) for shape in ((70,), (45, 70)))
        for x, w, bias, residual in product(_BOTH, _BOTH, biases, residuals):
            operands = Operand((45, 50), dtype, x), Operand((70, 50), dtype, w)
            yield *operands, bias, activation, residual
        for width in _WIDTHS:
            yield Operand((5, 20), dtype), Operand((width, 20), dtype), None, activation


def _softmax() -> Iterator[tuple[Any, ...]]:
    for dtype, width in product(_FLOATS, _WIDTHS):
        yield Operand((5, width), dtype), -1


def _norm(inputs: int, parameters: int) -> Iterator[tuple[Any, ...]]:
    for (x, p), width in product(_WITH_PARAMETERS, _WIDTHS):
        for chosen in product((Operand((width,), p), None), repeat=parameters):
            yield *[Operand((5, width), x)] * inputs, *chosen


def _swiglu() -> Iterator[tuple[Any, ...]]:
    for dtype, width, rows in product(_FLOATS, _WIDTHS, (5, 1)):
        yield Operand((5, width), dtype), Operand((rows, width), dtype)


def _rope() -> Iterator[tuple[Any, ...]]:
    for (x, tables), width in product(_WITH_PARAMETERS, _WIDTHS[:5]):
        yield Operand((2, 3, 7, width), x), Operand((7, width), tables), Operand((7, width), tables)


def _attention() -> Iterator[tuple[Any, ...]]:
    for dtype, size in product(_FLOATS, (40, 72, 200)):
        q, kv = Operand((1, 2, 45, size), dtype), Operand((1, 1, 150, size), dtype)
        yield q, kv, kv, None, True
        for mask in dict.fromkeys((torch.bool, torch.float32, dtype)):
            yield q, kv, kv, Operand((45, 150), mask), False


def _quant_matmul() -> Iterator[tuple[Any, ...]]:
    scales = Operand((45,), torch.float32), Operand((70,), torch.float32)
    for dtype, (out, bias), a, b in product(OPERAND_DTYPES, _WITH_PARAMETERS, _BOTH, _BOTH):
        operands = Operand((45, 300), dtype, a), Operand((300, 70), dtype, b)
        yield *operands, *scales, None, out
        yield *operands, *scales, Operand((70,), bias), out


# Each op's calls, and the numbers of leading arguments to train. Training fewer skips some work.
OPS: dict[str, tuple[Callable[[], Iterable[tuple[Any, ...]]], tuple[int, ...]]] = {
    "add": (_add, (2,)),
    "matmul": (_matmul, (2,)),
    "linear": (_linear, (5, 0)),
    "softmax": (_softmax, (1,)),
    "layer_norm": (lambda: _norm(1, 2), (3, 1)),
    "rms_norm": (lambda: _norm(1, 1), (2, 1)),
    "add_rms_norm": (lambda: _norm(2, 1), (3, 2)),
    "swiglu": (_swiglu, (2,)),
    "rope": (_rope, (3,)),
    "attention": (_attention, (4,)),
    "quant_matmul": (_quant_matmul, (0,)),
}


def samples_of(op: str) -> list[Sample]:
    calls, trained = OPS[op]
    return list(dict.fromkeys(Sample(op, args, count) for args in calls() for count in trained))


def library_variants(ops: Iterable[str] = OPS, target: str = "ascend") -> list[Variant]:
    """What the samples of these ops launch on a target. No compiler runs."""
    with rehearsal(target) as variants:
        for op in ops:
            for sample in samples_of(op):
                sample.run()
    return variants
