"""The sample calls in the ops' records, which prebuild, selftest, benchmarks and tests run.

An op's samples cover the three float dtypes, every option, and fp32 parameters beside 16-bit
activations.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.registry.op import OPS, public_ops
from pypto_ops.runtime.emit import Variant, rehearsal

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The dtype of the activations, and that of the parameters.
WITH_PARAMETERS = [(x, p) for x in FLOATS for p in dict.fromkeys((x, torch.float32))]
BOTH = (False, True)
# Just under each power of two, so that each width of chunk is chosen and has a tail.
WIDTHS = (*(2**n - 6 for n in range(5, 13)), 9000)
WIDE_ROW = 7000  # which the UB holds only in 16 bits
DEEP = 6000  # a K that is worth splitting between cores, if the product is small
SELFTEST_CALLS_PER_OP = 8


@dataclass(frozen=True)
class Operand:
    """A tensor that has not been made yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False
    indexes: int = 0  # if set, it holds distinct integers from -1 up to this
    scale: float = 1  # the standard deviation of floats
    # `values(shape, generator)` makes an operand that has rules of its own, as running totals do.
    values: Callable[[tuple[int, ...], torch.Generator], Tensor] | None = None

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}{' by columns' * self.transposed}"

    def make(self, generator: torch.Generator) -> Tensor:
        if self.values and self.transposed:
            turned = (*self.shape[:-2], self.shape[-1], self.shape[-2])
            return self.values(turned, generator).to(self.dtype).mT
        if self.values:
            return self.values(self.shape, generator).to(self.dtype)
        if self.indexes:
            chosen = torch.randperm(self.indexes + 1, generator=generator)[: math.prod(self.shape)]
            return (chosen - 1).view(self.shape).to(self.dtype)
        values = self.scale * torch.randn(self.shape, generator=generator)
        if not self.dtype.is_floating_point:
            values = values > -1 if self.dtype is torch.bool else (32 * values).clamp(-128, 127)
        values = values.to(self.dtype)
        return values.mT.contiguous().mT if self.transposed else values


@dataclass(frozen=True)
class Layer:
    """The sizes of a transformer layer, and the operands that most of its ops take."""

    dtype: torch.dtype
    tokens: int
    width: int
    head_size: int = 64
    batch: tuple[int, ...] = ()  # axes in front of the tokens
    expansion: int = 1  # how many times wider the feed-forward block is

    @property
    def heads(self) -> int:
        return max(1, self.width // self.head_size)

    @property
    def rows(self) -> Operand:
        return self.operand(*self.batch, self.tokens, self.width)

    @property
    def vector(self) -> Operand:
        return self.operand(self.width)

    @property
    def weight(self) -> Operand:
        return Operand((self.width, self.width), self.dtype, scale=self.width**-0.5)

    @property
    def by_head(self) -> Operand:
        return self.operand(math.prod(self.batch), self.heads, self.tokens, self.head_size)

    def operand(self, *shape: int) -> Operand:
        return Operand(shape, self.dtype)


@dataclass(frozen=True)
class Sample:
    op: str
    args: tuple[Any, ...]
    trained: int  # how many of the leading arguments need gradients

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))}), {self.trained} trained"

    def arguments(self, move: Callable[[Tensor], Tensor] = Tensor.cpu, seed: int = 0) -> list[Any]:
        generator = torch.Generator().manual_seed(seed)
        with torch.device("cpu"):  # so that the values are the same on every device
            args = [x.make(generator) if isinstance(x, Operand) else x for x in self.args]
        return [move(x) if isinstance(x, Tensor) else x for x in args]

    def run(
        self, move: Callable[[Tensor], Tensor] = Tensor.cpu, op: Any = None, seed: int = 0
    ) -> list[Tensor]:
        """The results, the written arguments and the gradients. The seed decides the values."""
        args = self.arguments(move, seed)
        tensors = [x for x in args[: self.trained] if isinstance(x, Tensor)]
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        outputs = OPS[self.op].results((op or OPS[self.op].call)(*args), args)
        if not leaves:
            return outputs
        # These are exact in any dtype, so that a run in higher precision sees the same ones.
        rng = torch.Generator().manual_seed(seed + 1)
        floats = [y for y in outputs if y.is_floating_point()]
        steps = [torch.randint(-16, 17, y.shape, generator=rng, device="cpu") for y in floats]
        grads = [(step / 8).to(y) for step, y in zip(steps, floats, strict=True)]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(floats, leaves, grads)]


def _sample(op: str, args: tuple[Any, ...], trained: int) -> Sample:
    return Sample(op, args, trained if OPS[op].has_gradient(*OPS[op].with_defaults(args)) else 0)


def samples_of(op: str) -> list[Sample]:
    calls, trained = OPS[op].samples, OPS[op].trained
    assert calls
    return list(dict.fromkeys(_sample(op, args, count) for args in calls() for count in trained))


def few_samples(op: str, count: int = SELFTEST_CALLS_PER_OP) -> list[Sample]:
    """At most `count` of the op's samples, and the same ones every time."""
    samples = samples_of(op)
    return random.Random(0).sample(samples, min(count, len(samples)))


def layer_samples(op: str, layer: Layer) -> dict[str, Sample]:
    calls, trained = OPS[op].layer_calls, max(OPS[op].trained)
    assert calls, f"the record of {op} has no layer_calls"
    return {name: _sample(op, args, trained) for name, args in calls(layer).items()}


def layer_sample(op: str, layer: Layer) -> Sample:
    """The op's first and fullest call in that layer."""
    return next(iter(layer_samples(op, layer).values()))


def vector_ops() -> list[str]:
    """The public ops that leave the cube idle, so that memory bandwidth is their limit."""

    def uses_cube(op: str) -> bool:
        with rehearsal("ascend") as variants:
            OPS[op].call(*layer_sample(op, Layer(FLOATS[0], 16, 64)).arguments())
        return any(p.core is CoreKind.CUBE for x in variants for p in x.translate().programs)

    return [op for op in public_ops() if not uses_cube(op)]


def library_variants(ops: Iterable[str], target: str = "ascend") -> list[Variant]:
    """The launches in the plans of these ops' samples and gradients. Nothing is built or run."""
    with rehearsal(target) as variants:
        for op in ops:
            for sample in samples_of(op):
                sample.run()
    return variants
