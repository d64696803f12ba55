"""`torch.ops.pypto.cross_entropy`, and what `linear_cross_entropy` shares with it.

A loss is a composite of two private ops. The first gives each row's loss, and the second reduces
those. So DTensor can shard the rows, and a mean still counts the live rows of all ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.losses.sum_losses import sum_losses
from pypto_ops.planning.losses import Labels, Slab, per_row_inputs, plan_logit_grads, plan_losses
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import as_matrix
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Sharding, axis_labels
from pypto_ops.runtime.plan import Plan

OPTIONS = 'int ignore_index=-100, str reduction="mean", float label_smoothing=0.0'
# `live` is 0 for an ignored row, and else 1. softmax(x) is exp(x - row_max) / row_sum.
PER_ROW = "(Tensor losses, Tensor live, Tensor row_max, Tensor row_sum)"
# Each reduction, with a label smoothing.
SAMPLE_OPTIONS = (("mean", 0.0), ("sum", 0.1), ("none", 0.0))


def per_row_outputs(
    op: str, name: str, rows: Tensor, target: Tensor, smoothing: float
) -> tuple[Tensor, ...]:
    checks.require_indices(op, target=target)
    if rows.dim() == 0 or not checks.same_shape(rows.shape[:-1], target.shape):
        raise LaunchError(
            f"pypto.{op} needs a target with the shape of {name}, less its last axis, "
            f"but {name} is {list(rows.shape)} and target is {list(target.shape)}"
        )
    if not 0 <= smoothing <= 1:
        raise LaunchError(f"pypto.{op} needs a label_smoothing from 0 to 1, got {smoothing}")
    return tuple(rows.new_empty(rows.shape[:-1], dtype=torch.float32) for _ in range(4))


def _outputs(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float
) -> tuple[Tensor, ...]:
    checks.require_floats("cross_entropy", logits=logits)
    return per_row_outputs("cross_entropy", "logits", logits, target, smoothing)


def _plan(
    plan: Plan, outputs: tuple[Tensor, ...], logits: Tensor, target: Tensor, *options: Any
) -> None:
    if target.numel():
        labels = Labels(plan.contiguous(target), logits.size(-1), *options)
        plan_losses(plan, outputs, [Slab(logits)], labels)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[-2:]
    ctx.save_for_backward(*inputs[:-2], *output[2:])
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    backward = torch.ops.pypto._cross_entropy_backward
    return backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def check_saved(op: str, target: Tensor, **per_row: Tensor) -> None:
    for name, x in per_row.items():
        if x.dtype is not torch.float32 or not checks.same_shape(x.shape, target.shape):
            raise LaunchError(f"pypto.{op} needs {name} in fp32, with the shape of target")


def _backward_outputs(
    grad: Tensor, logits: Tensor, target: Tensor, row_max: Tensor, row_sum: Tensor, *options: Any
) -> Tensor:
    _outputs(logits, target, *options)
    check_saved("_cross_entropy_backward", target, grad=grad, row_max=row_max, row_sum=row_sum)
    return logits.new_empty(logits.shape)


def _plan_backward(
    plan: Plan,
    out: Tensor,
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    *options: Any,
) -> None:
    if out.numel():
        labels = Labels(plan.contiguous(target), logits.size(-1), *options)
        per_row = per_row_inputs(plan, grad, row_max, row_sum)
        plan_logit_grads(plan, out, Slab(logits), labels, per_row)


def _sharding(logits: Size, target: Size, *options: Any) -> Sharding:
    rows = axis_labels(len(target))
    return Sharding([[*rows, None], rows], [rows] * 4)


def _backward_sharding(grad: Size, *others: Any) -> Sharding:
    rows = axis_labels(len(grad))
    return Sharding([rows, [*rows, None], rows, rows, rows], [[*rows, None]])


# The reduction


def reduced(op: str, per_row: tuple[Tensor, ...], reduction: str) -> Tensor:
    losses, live, *_ = per_row
    if reduction == "none":
        return losses
    if reduction not in ("mean", "sum"):
        raise LaunchError(
            f'pypto.{op} needs a reduction of "mean", "sum" or "none", got "{reduction}"'
        )
    return torch.ops.pypto._sum_losses(losses, live if reduction == "mean" else None)


def _sum_outputs(losses: Tensor, live: Tensor | None) -> Tensor:
    return losses.new_empty((), dtype=torch.float32)


def _plan_sum(plan: Plan, out: Tensor, losses: Tensor, live: Tensor | None) -> None:
    """The sum of `losses`, divided by that of `live` if it is given."""
    terms = plan.contiguous(losses, torch.float32)
    flags = terms if live is None else plan.contiguous(live, torch.float32)
    counts = terms.numel(), -1 if live is None else flags.numel()
    plan.launch(sum_losses, 1, {}, terms, flags, out, *counts)


def _save_sum(ctx: Any, inputs: tuple[Tensor, Tensor | None], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (live,) = ctx.saved_tensors
    each = grad if live is None else torch.ops.pypto._sum_losses(grad, live)
    return each.expand(ctx.shape), None


def _sum_sharding(losses: Size, live: Size | None) -> Sharding:
    """Ranks differ in their live rows, so a mean gathers the rows' losses."""
    if live is None:
        return Sharding([axis_labels(len(losses)), None], [[]])
    return Sharding([[None] * len(losses), [None] * len(live)], [[]])


# The public op


def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    per_row = torch.ops.pypto._cross_entropy_forward(logits, target, ignore_index, smoothing)
    return reduced("cross_entropy", per_row, reduction)


def reference(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    loss = F.cross_entropy(
        as_matrix(logits).to(torch.promote_types(logits.dtype, torch.float32)),
        target.flatten().long(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def targets(
    shape: tuple[int, ...], classes: int, ignored: int, dtype: torch.dtype = torch.int64
) -> Operand:
    return Operand(shape, dtype, values=_random_targets(classes, ignored))


@functools.cache  # so that equal samples compare equal
def _random_targets(
    classes: int, ignored: int
) -> Callable[[tuple[int, ...], torch.Generator], Tensor]:
    def values(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        target = torch.randint(classes, shape, generator=generator)
        target.view(-1)[1::5] = ignored
        return target

    return values


def _samples() -> Iterator[tuple[Any, ...]]:
    kinds = [(70, torch.int32), (9000, torch.int64)]
    for dtype, (classes, index), options in product(FLOATS, kinds, SAMPLE_OPTIONS):
        yield Operand((11, classes), dtype), targets((11,), classes, -100, index), -100, *options


def calls_in_layer(op: str, layer: Layer, *inputs: Operand) -> dict[str, tuple[Any, ...]]:
    """Class 0 is the ignored one, since torch_npu documents no negative target."""
    args = *inputs, targets((*layer.batch, layer.tokens), layer.expansion * layer.width, 0), 0
    return {f"{op}, smoothed sum": (*args, "sum", 0.1), op: args}


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    logits = layer.operand(*layer.batch, layer.tokens, layer.expansion * layer.width)
    return calls_in_layer("cross_entropy", layer, logits)


def npu_loss(
    npu: Any, logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """It takes [N, C]. Its first result is the loss, in the logits' dtype and with one axis."""
    loss, *_ = npu.npu_cross_entropy_loss(
        as_matrix(logits),
        target.flatten().long(),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=smoothing,
    )
    return loss.float().view(target.shape if reduction == "none" else ())


def _npu_peers(npu: Any, *args: Any) -> dict[str, Any]:
    return {
        "F.cross_entropy": lambda: reference(*args),
        "npu_cross_entropy_loss": lambda: npu_loss(npu, *args),
    }


define(
    Op(
        "_cross_entropy_forward(Tensor logits, Tensor target, int ignore_index, "
        f"float label_smoothing) -> {PER_ROW}",
        _outputs,
        _plan,
        save=save,
        backward=_backward,
        sharding=_sharding,
    )
)
define(
    Op(
        "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor row_max, "
        "Tensor row_sum, int ignore_index, float label_smoothing) -> Tensor",
        _backward_outputs,
        _plan_backward,
        sharding=_backward_sharding,
    )
)
define(
    Op(
        "_sum_losses(Tensor losses, Tensor? live) -> Tensor",
        _sum_outputs,
        _plan_sum,
        save=_save_sum,
        backward=_sum_backward,
        sharding=_sum_sharding,
    )
)
# It needs no rule for autocast, since it computes in fp32 and gives fp32 whatever the logits are.
define(
    Op(
        f"cross_entropy(Tensor logits, Tensor target, {OPTIONS}) -> Tensor",
        composite=_cross_entropy,
        reference=reference,
        samples=_samples,
        trained=(1,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`F.cross_entropy` with the classes on the last axis, in fp32",
        operands="See [losses.md](losses.md)",
        sharded_along=(
            "any axis but the last. A sum is `Partial`, and a mean gathers two numbers for each row"
        ),
    )
)
