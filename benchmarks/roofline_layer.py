"""One Llama-3-8B layer of transformers, in bf16 with a padding mask, on the stand-in device.

A layer's figures are those of a model of two layers less those of a model of one. That leaves out
what a model does once, such as its mask and its rotary tables. The first layer cancels out, so
it gets a narrow MLP, which is quicker to simulate.

The roofline is one launch, plus the larger of two times. One is that of the products' FLOPs, where
attention counts only the keys that a causal mask shows. The other is that of the bytes that must
move: the weights, the layer's input and output, and the keys and values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from roofline_cases import HEAD, LAUNCH, PEAK_BYTES, PEAK_FLOPS

import pypto_ops
from pypto_ops import standin

HIDDEN, MLP, HEADS, KV_HEADS = 4096, 14336, 32, 8
PADDING = 3  # tokens, at the start of the first sequence


class Step(NamedTuple):
    """A forward pass. If `keys` outnumber `tokens`, the others are in a static cache."""

    batch: int
    tokens: int
    keys: int

    @property
    def name(self) -> str:
        if self.tokens == self.keys:
            return f"prefill, {self.tokens} tokens"
        return f"decode, batch {self.batch}, {self.keys} keys"

    @property
    def roofline(self) -> float:
        weights = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD + 3 * MLP)
        scores = self.tokens * (self.keys - (self.tokens - 1) / 2)
        flops = 2 * self.batch * (self.tokens * weights + 2 * scores * HEADS * HEAD)
        elements = weights + 2 * self.batch * (self.tokens * HIDDEN + self.keys * KV_HEADS * HEAD)
        return LAUNCH + max(flops / PEAK_FLOPS, 2 * elements / PEAK_BYTES)


STEPS = [Step(1, 2048, 2048), *(Step(batch, 1, keys) for keys in (2048, 4096) for batch in (1, 16))]


class Cost(NamedTuple):
    microseconds: Counter[str]  # by kernel
    launches: int
    aten: Counter[str]  # launches, which no estimate includes


def compiled(model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend="pypto", fullgraph=True, dynamic=False)


def layer_cost(step: Step, wrap: Callable[[Any], Any]) -> Cost:
    one, two = (_model_cost(step, wrap, layers) for layers in (1, 2))
    two.microseconds.subtract(one.microseconds)
    return Cost(two.microseconds, two.launches - one.launches, two.aten - one.aten)


@torch.no_grad()
def _model_cost(step: Step, wrap: Callable[[Any], Any], layers: int) -> Cost:
    standin.install()
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        num_hidden_layers=layers,
        vocab_size=16,
    )
    with torch.device("meta"):
        model = transformers.LlamaModel(config)
        narrow = transformers.LlamaConfig(hidden_size=HIDDEN, intermediate_size=HEAD)
        model.layers[0].mlp = type(model.layers[0].mlp)(narrow)
    model.bfloat16().eval().to_empty(device="npu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.zero_()  # no estimate depends on the values
    model = wrap(model)
    ids = torch.zeros(step.batch, step.tokens, dtype=torch.long, device="npu")
    mask = torch.ones(step.batch, step.keys, dtype=torch.long, device="npu")
    mask[0, :PADDING] = 0

    def filled_cache() -> Any:
        if step.keys == step.tokens:
            return None
        cache = transformers.StaticCache(config, max_cache_len=step.keys)
        shape = step.batch, KV_HEADS, step.keys - step.tokens, HEAD
        past = torch.zeros(shape, dtype=torch.bfloat16, device="npu")
        for layer in range(layers):
            cache.update(past, past, layer)
        return cache

    with pypto_ops.target("cpu"):  # so that compiling is not counted
        model(ids, attention_mask=mask, past_key_values=filled_cache())
    cache = filled_cache()
    with pypto_ops.findings("off"), pypto_ops.profile() as ours, torch.profiler.profile() as host:
        model(ids, attention_mask=mask, past_key_values=cache)
    times: Any = Counter()
    for launch in ours.launches:
        times[launch.name] += launch.microseconds
    calls = [event for event in host.events() if event.cpu_parent is None]
    return Cost(times, len(ours.launches), Counter(_aten_launches(calls)))


def _aten_launches(events: Iterable[Any]) -> Iterator[str]:
    """The outermost ops that have a kernel of their own, except for views and allocations."""
    for event in events:
        space, _, name = event.name.partition("::")
        if space != "aten" or not _has_kernel(name):
            yield from _aten_launches(event.cpu_children)
        elif not (name.startswith(("empty", "set_", "resize")) or _is_view(name)):
            yield name


def _has_kernel(name: str) -> bool:
    packet = getattr(torch.ops.aten, name)
    return name == "copy_" or any(
        torch._C._dispatch_has_kernel(x.name()) and x.has_kernel_for_dispatch_key("CPU")
        for x in (getattr(packet, overload) for overload in packet.overloads())
    )


def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name)
    return any(getattr(packet, overload).is_view for overload in packet.overloads())


def table(steps: Iterable[Step] = STEPS) -> Iterator[str]:
    yield "\nA Llama-3-8B layer. Launches are ours + ATen's, and no estimate includes ATen's.\n"
    columns = "Roofline (us) | Compiled (us) | Share | Launches | Op by op (us) | Share | Launches"
    yield from (f"| Case | {columns} |", "|---|" + "--:|" * 7)
    notes = []
    for step in steps:
        cells = [step.name, f"{step.roofline:.1f}"]
        for label, wrap in (("compiled", compiled), ("op by op", pypto_ops.patch)):
            cost = layer_cost(step, wrap)
            time = cost.microseconds.total()
            cells += [f"{time:.1f}", f"{step.roofline / time:.0%}"]
            cells.append(f"{cost.launches} + {cost.aten.total()}")
            ours = ", ".join(f"{x} {us:.1f}" for x, us in cost.microseconds.most_common() if us)
            aten = ", ".join(f"{count} {x}" for x, count in cost.aten.most_common())
            notes.append(f"- {step.name}, {label}, in us: {ours}. ATen: {aten or 'none'}.")
        yield f"| {' | '.join(cells)} |"
    yield from ("", *notes)
