"""`torch.ops.pypto.linear_cross_entropy`, which computes its logits a slab of classes at a time.

The backward pass computes each slab again. A slab's rows of the weight's gradient are then one
product, so only the gradient of `x` is added up over the slabs, and that is done in fp32.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.losses.row_parts import MAX_WIDTH
from pypto_ops.kernels.products.matmul import matmul
from pypto_ops.ops import cross_entropy
from pypto_ops.ops.add import plan_add
from pypto_ops.planning.gemm import gemm_parts
from pypto_ops.planning.losses import Labels, Slab, per_row_inputs, plan_logit_grads, plan_losses
from pypto_ops.planning.strides import for_product
from pypto_ops.registry import autocast, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import BOTH, FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Sharding, axis_labels
from pypto_ops.runtime.plan import Plan

_NAME = "linear_cross_entropy"
# A slab holds at most this many logits, unless that would make it narrower than a step.
_SLAB_LOGITS, _SLAB_STEP = 2**25, 1024


def _outputs(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, smoothing: float
) -> tuple[Tensor, ...]:
    checks.require_one_float_dtype(_NAME, x=x, weight=weight)
    if x.dim() == 0 or weight.dim() != 2 or x.size(-1) != weight.size(1):
        raise LaunchError(
            f"pypto.{_NAME} needs x as [..., K] and weight as [classes, K], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    return cross_entropy.per_row_outputs(_NAME, "x", x, target, smoothing)


def _prepare(
    plan: Plan, x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Labels]:
    """Makes here, once, any copy that each slab's products would make."""
    rows = target.numel()
    x, weight = (
        for_product(plan, matrix) for matrix in (plan.reshape(x, (rows, x.size(-1))), weight)
    )
    width = min(MAX_WIDTH, max(1, _SLAB_LOGITS // rows // _SLAB_STEP) * _SLAB_STEP)
    labels = Labels(plan.contiguous(target), weight.size(0), ignore_index, smoothing, width)
    return x, weight, labels


def _multiply(plan: Plan, out: Tensor, a: Tensor, b: Tensor) -> None:
    for part in gemm_parts(plan, a, b, [], [out]):
        plan.launch(matmul, part.block_dim, part.key, *part.inputs, *part.outputs, part.tiling)


def _slab_memory(plan: Plan, labels: Labels, dtype: torch.dtype) -> Tensor:
    return plan.empty((labels.target.numel(), min(labels.width, labels.classes)), dtype)


def _narrowed(memory: Tensor, cols: int) -> Tensor:
    """A contiguous matrix of fewer columns, in the same memory."""
    return memory.as_strided((memory.size(0), cols), (cols, 1))


def _slabs(plan: Plan, x: Tensor, weight: Tensor, labels: Labels) -> Iterator[Slab]:
    """Each overwrites the one before it."""
    memory = _slab_memory(plan, labels, torch.float32)
    for first in range(0, max(1, labels.classes), labels.width):
        weights = weight[first : first + labels.width]
        _multiply(plan, logits := _narrowed(memory, weights.size(0)), x, weights.t())
        yield Slab(logits, first)


def _plan(plan: Plan, outputs: tuple[Tensor, ...], *args: Any) -> None:
    if outputs[0].numel():
        x, weight, labels = _prepare(plan, *args)
        plan_losses(plan, outputs, _slabs(plan, x, weight, labels), labels)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    grad_x, grad_weight = torch.ops.pypto._linear_cross_entropy_backward(
        grad, *ctx.saved_tensors, *ctx.options, needs_x, needs_weight
    )
    return grad_x if needs_x else None, grad_weight if needs_weight else None, None, None, None


def _backward_outputs(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    ignore_index: int,
    smoothing: float,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor]:
    """A gradient that is not needed is empty."""
    _outputs(x, weight, target, ignore_index, smoothing)
    saved = {"grad": grad, "row_max": row_max, "row_sum": row_sum}
    cross_entropy.check_saved(f"_{_NAME}_backward", target, **saved)
    return x.new_empty(x.shape if needs_x else 0), x.new_empty(weight.shape if needs_weight else 0)


def _plan_backward(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    ignore_index: int,
    smoothing: float,
    needs_x: bool,
    needs_weight: bool,
) -> None:
    grad_x, grad_weight = outputs
    if x.numel() == 0 or weight.numel() == 0:
        plan.fill(grad_x, 0)
        plan.fill(grad_weight, 0)
        return
    x, weight, labels = _prepare(plan, x, weight, target, ignore_index, smoothing)
    per_row = per_row_inputs(plan, grad, row_max, row_sum)
    memory = _slab_memory(plan, labels, x.dtype)
    if needs_x and labels.classes > labels.width:
        total, term = (plan.empty(x.shape, torch.float32) for _ in range(2))
    for slab in _slabs(plan, x, weight, labels):
        grads = _narrowed(memory, slab.logits.size(1))
        plan_logit_grads(plan, grads, slab, labels, per_row)
        classes = slice(slab.first_class, slab.first_class + labels.width)
        if needs_weight:
            _multiply(plan, grad_weight[classes], grads.t(), x)
        if needs_x:
            so_far = grad_x.view(x.shape) if classes.stop >= labels.classes else total
            if slab.first_class == 0:
                _multiply(plan, so_far, grads, weight[classes])
            else:
                _multiply(plan, term, grads, weight[classes])
                plan_add(plan, so_far, total, term, 1)


def _sharding(x: Size, weight: Size, target: Size, *options: Any) -> Sharding:
    rows = axis_labels(len(target))
    return Sharding([[*rows, None], [None, None], rows], [rows] * 4)


def _backward_sharding(grad: Size, *others: Any) -> Sharding:
    rows, (needs_x, needs_weight) = axis_labels(len(grad)), others[-2:]
    return Sharding(
        [rows, [*rows, None], [None, None], rows, rows, rows],
        [[*rows, None] if needs_x else None, [None, None] if needs_weight else None],
    )


def _linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    forward = torch.ops.pypto._linear_cross_entropy_forward
    per_row = forward(x, weight, target, ignore_index, smoothing)
    return cross_entropy.reduced(_NAME, per_row, reduction)


def _reference(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return cross_entropy.reference(F.linear(x, weight), *others)


def _samples() -> Iterator[tuple[Any, ...]]:
    class_counts = (70, 2 * MAX_WIDTH + 70)  # one slab, and three
    for dtype, classes, x_order, weight_order in product(FLOATS, class_counts, BOTH, BOTH):
        x = Operand((11, 20), dtype, x_order)
        weight = Operand((classes, 20), dtype, weight_order, scale=0.25)
        for options in cross_entropy.SAMPLE_OPTIONS:
            yield x, weight, cross_entropy.targets((11,), classes, -100), -100, *options


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    shape = layer.expansion * layer.width, layer.width
    weight = Operand(shape, layer.dtype, scale=layer.width**-0.5)
    return cross_entropy.calls_in_layer(_NAME, layer, layer.rows, weight)


def _npu_peers(npu: Any, x: Tensor, weight: Tensor, *others: Any) -> dict[str, Any]:
    return {
        "F.linear and F.cross_entropy": lambda: _reference(x, weight, *others),
        "F.linear and npu_cross_entropy_loss": lambda: cross_entropy.npu_loss(
            npu, F.linear(x, weight), *others
        ),
    }


define(
    Op(
        "_linear_cross_entropy_forward(Tensor x, Tensor weight, Tensor target, int ignore_index, "
        f"float label_smoothing) -> {cross_entropy.PER_ROW}",
        _outputs,
        _plan,
        save=cross_entropy.save,
        backward=_backward,
        sharding=_sharding,
    )
)
define(
    Op(
        "_linear_cross_entropy_backward(Tensor grad, Tensor x, Tensor weight, Tensor target, "
        "Tensor row_max, Tensor row_sum, int ignore_index, float label_smoothing, bool needs_x, "
        "bool needs_weight) -> (Tensor grad_x, Tensor grad_weight)",
        _backward_outputs,
        _plan_backward,
        sharding=_backward_sharding,
    )
)
define(
    Op(
        "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, "
        f"{cross_entropy.OPTIONS}) -> Tensor",
        composite=_linear_cross_entropy,
        autocast=autocast.lower("x", "weight"),
        reference=_reference,
        samples=_samples,
        trained=(2,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`cross_entropy(x @ weight.T, target)`, without holding all the logits",
        operands="See [losses.md](losses.md)",
        sharded_along="any axis of `x` but the last, as for `cross_entropy`. `weight` is gathered",
    )
)
