"""Plans launches of the kernels in `kernels/quantized/`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.quantized import quantize as by_rows
from pypto_ops.kernels.quantized.block_scaled_matmul import SCALED_BLOCK, block_scaled_matmul
from pypto_ops.kernels.quantized.dequantize import LOADED_GROUPS
from pypto_ops.kernels.quantized.mx_matmul import PAIR, mx_matmul
from pypto_ops.kernels.quantized.quant_tiling import TILE_COLS, TILE_ROWS
from pypto_ops.kernels.quantized.quantize_mx import MX_BLOCK, MxTiling, count_chunks, quantize_mx
from pypto_ops.kernels.quantized.weight_quant_matmul import SIDE, block_span, weight_quant_matmul
from pypto_ops.kernels.tiling.gemm import GemmTiling
from pypto_ops.planning import strides
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.rows import band_parts
from pypto_ops.runtime.plan import Plan

FP4 = torch.float4_e2m1fn_x2
_TILE_OVERHEAD = 32  # what starting and ending a tile costs, in columns


def per_byte(dtype: torch.dtype) -> int:
    """How many elements one item of a quantized tensor holds."""
    return 2 if dtype in (FP4, torch.uint8) else 1


def largest_value(dtype: torch.dtype) -> float:
    return 6.0 if dtype is FP4 else 127.0 if dtype is torch.int8 else torch.finfo(dtype).max


def _padded(plan: Plan, tensor: Tensor, multiple: int) -> Tensor:
    """With dense rows, which zeros fill up to a multiple."""
    *rows, cols = tensor.shape
    if cols % multiple == 0:
        return strides.with_dense_rows(plan, tensor)
    longer = plan.zeros((*rows, ceil_div(cols, multiple) * multiple), tensor.dtype)
    plan.copy(longer[..., :cols], tensor)
    return longer


def _as_matrix(plan: Plan, tensor: Tensor) -> Tensor:
    return plan.reshape(tensor, (math.prod(tensor.shape[:-1]), tensor.size(-1)))


# Quantizing


def plan_quantize(plan: Plan, values: Tensor, scales: Tensor, x: Tensor, block: int) -> None:
    """Each block is a row to the kernel."""
    x = _padded(plan, x, block)
    whole = values if x.shape == values.shape else plan.empty(x.shape, values.dtype)
    width = next((width for width in by_rows.WIDTHS if width >= block), by_rows.WIDTHS[-1])
    inputs = [x.unflatten(-1, (-1, block))]
    outputs = [whole.unflatten(-1, (-1, block)), scales[..., None]]
    limits = largest_value(values.dtype), torch.finfo(torch.float32).tiny
    for part in band_parts(plan, inputs, outputs, block, {"Width": width}, by_rows.CHUNK // width):
        args = *part.inputs, *part.outputs, *limits, part.tiling
        plan.launch(by_rows.quantize, part.block_dim, part.key, *args)
    if whole is not values:
        plan.copy(values, whole[..., : values.size(-1)])


def plan_quantize_mx(plan: Plan, values: Tensor, scales: Tensor, x: Tensor) -> None:
    x = _padded(plan, x, MX_BLOCK)
    shape = (*x.shape[:-1], x.size(-1) // per_byte(values.dtype))
    whole = values if shape == values.shape else plan.empty(shape, values.dtype)
    x = x.view(1, -1) if x.is_contiguous() else _as_matrix(plan, x)
    tiling = MxTiling(x.size(0), x.size(1), x.stride(0))
    block_dim = min(count_chunks(tiling), policy_for(plan.target).vector_blocks(x.numel()))
    plan.launch(quantize_mx, block_dim, {}, x, whole, scales, tiling)
    if whole is not values:
        plan.copy(values, whole[..., : values.size(-1)])


# Products


def _tiling(
    plan: Plan, out: Tensor, k: int, widest: int, inputs: Sequence[Tensor]
) -> tuple[int, GemmTiling]:
    """The block count and the tiling. Tiles get the width that ends the last wave soonest."""
    n = out.size(-1)
    m = out.numel() // n
    down, cores = ceil_div(m, TILE_ROWS), plan.target.workers(CoreKind.CUBE)
    cols = min(
        range(widest, 0, -16),
        key=lambda cols: ceil_div(down * ceil_div(n, cols), cores) * (cols + _TILE_OVERHEAD),
    )
    count = down * ceil_div(n, cols)
    # A single row may have any stride, but MX scales need an even one.
    pitches = [x.stride(0) if len(x) > 1 else x.size(1) for x in inputs] + [0] * (12 - len(inputs))
    tiling = GemmTiling(1, 1, m, n, k, TILE_ROWS, cols, k, pitches, last_k=k, uncut=count)
    return policy_for(plan.target).cube_blocks(count), tiling


def _bias_and_output(plan: Plan, bias: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor, int]:
    """The arguments `bias`, `out` and `bias_bytes` of a kernel."""
    if bias is None:
        return out, out, 0
    bias = plan.contiguous(bias, out.dtype if bias.dtype is out.dtype else torch.float32)
    return bias, out, bias.itemsize


def _plan_empty_product(plan: Plan, out: Tensor, k: int, bias: Tensor | None) -> bool:
    """Plans a product that has nothing to multiply. Returns whether this is one."""
    if k == 0 and bias is None:
        plan.fill(out, 0)
    elif k == 0 and bias is not None:
        plan.copy(out, bias)
    return k == 0 or out.numel() == 0


def plan_mx_matmul(
    plan: Plan,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
) -> None:
    if _plan_empty_product(plan, out, a.size(-1), bias):
        return
    operands = _as_matrix(plan, a), b.t()
    inputs = [strides.for_l1(plan, _padded(plan, x, PAIR // per_byte(a.dtype))) for x in operands]
    inputs += [
        plan.contiguous(_padded(plan, x, 2)) for x in (_as_matrix(plan, scale_a), scale_b.t())
    ]
    block_dim, tiling = _tiling(plan, out, inputs[0].size(1) * per_byte(a.dtype), TILE_COLS, inputs)
    plan.launch(mx_matmul, block_dim, {}, *inputs, *_bias_and_output(plan, bias, out), tiling)


def _with_dense_rows_in(plan: Plan, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    is_ready = matrix.dtype is dtype and strides.is_dense_along(matrix, -1)
    return matrix if is_ready else plan.contiguous(matrix, dtype)


def plan_block_scaled_matmul(
    plan: Plan,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
) -> None:
    if _plan_empty_product(plan, out, a.size(-1), bias):
        return
    inputs = [strides.for_l1(plan, x) for x in (_as_matrix(plan, a), b.t())]
    scales = _as_matrix(plan, scale_a), scale_b.t()
    inputs += [_with_dense_rows_in(plan, x, torch.float32) for x in scales]
    shift = 0 if scale_b.size(1) == b.size(1) else SCALED_BLOCK.bit_length() - 1
    block_dim, tiling = _tiling(plan, out, a.size(-1), TILE_COLS, inputs)
    args = *inputs, *_bias_and_output(plan, bias, out), shift, tiling
    plan.launch(block_scaled_matmul, block_dim, {}, *args)


def dequantizing_dtype(x: Tensor, scales: Tensor, zeros: Tensor | None) -> torch.dtype:
    """That of `x` if it holds the scales and zeros exactly, and otherwise fp32."""
    holds_zeros = zeros is None or zeros.dtype in (x.dtype, torch.int8, torch.uint8)
    return x.dtype if scales.dtype is x.dtype and holds_zeros else torch.float32


def plan_weight_quant_matmul(
    plan: Plan,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    backward: bool,
) -> None:
    if _plan_empty_product(plan, out, x.size(-1), bias):
        return
    dtype, groups = dequantizing_dtype(x, scales, zeros), scales.size(1)
    inputs = [strides.for_l1(plan, _as_matrix(plan, x)), strides.with_dense_rows(plan, weight)]
    inputs.append(_with_dense_rows_in(plan, scales, dtype))
    inputs.append(inputs[-1] if zeros is None else _with_dense_rows_in(plan, zeros, dtype))

    group = weight.size(1) * per_byte(weight.dtype) // groups
    span = block_span(x.dtype is torch.float32, weight.dtype is torch.uint8, backward)
    # Whole blocks that are sure to touch no more groups than one load brings.
    is_aligned = groups <= LOADED_GROUPS or span % group == 0
    window = max(1, (LOADED_GROUPS - (not is_aligned)) * group // span) * span
    block_dim, tiling = _tiling(plan, out, x.size(-1), SIDE, inputs)
    has_zeros = int(zeros is not None)
    args = *inputs, *_bias_and_output(plan, bias, out), has_zeros, group, window, tiling
    plan.launch(weight_quant_matmul, block_dim, {"Backward": backward}, *args)
