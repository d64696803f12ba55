"""The calls that the benchmarks of ops time. They come from the ops' records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.registry.op import OPS, Op
from pypto_ops.registry.samples import FLOATS, Layer, layer_samples

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    ours: Function
    eager: Function
    args: tuple[Any, ...]
    op: Op | None = None

    def results(self, run: Function, dtype: torch.dtype | None = None) -> list[Tensor]:
        """What `run` returns and writes, given copies of the arguments with floats in `dtype`."""
        args = [_copy(x, dtype) for x in self.args]
        return self.op.results(run(*args), args) if self.op else [run(*args)]

    def errors(self, peers: dict[str, Function], dtype: torch.dtype) -> dict[str, float]:
        """Each peer's relative distance from eager's results in that higher precision."""

        def joined(results: list[Tensor]) -> Tensor:
            return torch.cat([x.flatten().to(dtype) for x in results])

        exact = joined(self.results(self.eager, dtype))
        # On one fp32 number, such as a loss, eager can be exact. So the last place does not count.
        least = torch.finfo(torch.float32).eps if exact.numel() == 1 else 0.0
        return {
            name: max(float((joined(self.results(run)) - exact).norm() / exact.norm()), least)
            for name, run in peers.items()
        }


def _copy(value: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype if value.is_floating_point() else None, copy=True)
    return dtype if dtype and value in FLOATS else value


def op_cases(ops: Iterable[str], layer: Layer, device: str) -> Iterator[Case]:
    for op in map(OPS.__getitem__, ops):
        for name, sample in layer_samples(op.name, layer).items():
            assert op.reference
            args = op.with_defaults(sample.arguments(lambda x: x.to(device)))
            yield Case(name, op.call, op.reference, args, op)


def feed_forward(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = F.rms_norm(x, weight.shape, weight, 1e-6)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def feed_forward_case(layer: Layer, device: str) -> Case:
    width, hidden = layer.width, 3 * layer.width
    x, weight = torch.randn(layer.tokens, width), torch.randn(width)
    gate, up = (torch.randn(hidden, width) * width**-0.5 for _ in range(2))
    down = torch.randn(width, hidden) * hidden**-0.5
    args = tuple(value.to(device, layer.dtype) for value in (x, weight, gate, up, down))
    compiled = torch.compile(feed_forward, backend="pypto", dynamic=False)
    return Case("compiled feed-forward block", compiled, feed_forward, args)
