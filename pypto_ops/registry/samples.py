"""The sample calls in the ops' records, which prebuild, selftest and the tests run.

An op's samples cover the three float dtypes, every option, and fp32 parameters beside 16-bit
activations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pypto_ops.registry.op import OPS
from pypto_ops.runtime.emit import Variant, rehearsal

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The dtype of the activations, and that of the parameters.
WITH_PARAMETERS = [(x, p) for x in FLOATS for p in dict.fromkeys((x, torch.float32))]
BOTH = (False, True)
# Just under each power of two, so that each width of chunk is chosen and has a tail.
WIDTHS = (*(2**n - 6 for n in range(5, 13)), 9000)


@dataclass(frozen=True)
class Operand:
    """A tensor that has not been made yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False
    indexes: int = 0  # if set, it holds distinct integers from -1 up to this

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}{' by columns' * self.transposed}"

    def make(self, generator: torch.Generator) -> Tensor:
        if self.indexes:
            chosen = torch.randperm(self.indexes + 1, generator=generator)[: math.prod(self.shape)]
            return (chosen - 1).view(self.shape).to(self.dtype)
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
        """The results, the written arguments and the gradients, from the same values every time."""
        generator = torch.Generator().manual_seed(0)
        args = [move(x.make(generator)) if isinstance(x, Operand) else x for x in self.args]
        tensors = [x for x in args[: self.trained] if isinstance(x, Tensor)]
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        result = (op or getattr(torch.ops.pypto, self.op))(*args)
        outputs = [result] if isinstance(result, Tensor) else list(result or ())
        outputs += [args[at] for at in OPS[self.op].written]
        if not leaves:
            return outputs
        # These are exact in any dtype, so that a run in higher precision sees the same ones.
        steps = [torch.randint(-16, 17, y.shape, generator=generator) / 8 for y in outputs]
        grads = [step.to(y) for step, y in zip(steps, outputs, strict=True)]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def samples_of(op: str) -> list[Sample]:
    calls, trained = OPS[op].samples, OPS[op].trained
    assert calls
    return list(dict.fromkeys(Sample(op, args, count) for args in calls() for count in trained))


def library_variants(ops: Iterable[str], target: str = "ascend") -> list[Variant]:
    """The launches in the plans of these ops' samples and gradients. Nothing is built or run."""
    with rehearsal(target) as variants:
        for op in ops:
            for sample in samples_of(op):
                sample.run()
    return variants
