"""Gated linear units: out = activation(gate) * up, and its gradients."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import GELU, GELU_TANH, SILU, activate, differentiate
from pypto_ops.kernels.common.chunks import copy, fetch, make_ring, make_scratch, read, write
from pypto_ops.kernels.common.functions import horner_step, sigmoid
from pypto_ops.kernels.tiling.elementwise import (
    ElementwiseKey,
    ElementwiseTiling,
    chunk_shape,
    input_tensor,
    locate,
    my_chunks,
    output_tensor,
)
from pypto_ops.runtime.tilingkey import TilingKeyField


class GluKey:
    Width = ElementwiseKey.Width
    Activation = TilingKeyField(bits=2, values=[SILU, GELU, GELU_TANH])


@pl.jit(
    tiling_key=GluKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "out": "dtype"},
)
def glu(
    gate: pl.Ptr[pl.DT_UINT8],
    up: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: ElementwiseTiling,
):
    gates = input_tensor(gate, gate_dtype, tiling, 0)
    ups = input_tensor(up, up_dtype, tiling, 1)
    result = output_tensor(out, dtype, tiling)
    shape = chunk_shape(Width)
    gate_ring = make_ring(shape, gate_dtype)
    up_ring = make_ring(shape, up_dtype)
    out_ring = make_ring(shape, dtype)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    t1 = make_scratch(shape)

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            fetch(value, gate_ring, gates, gate_dtype, place)
            activate(value, Activation, t0, t1)
            pl.mul(value, value, read(up_ring, ups, up_dtype, place, t0))
            write(out_ring, result, dtype, place, value)


@pl.jit(
    tiling_key=GluKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "grad": "dtype"},
)
def glu_backward(
    gate: pl.Ptr[pl.DT_UINT8],
    up: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    grad_gate: pl.Ptr[pl.DT_UINT8],
    grad_up: pl.Ptr[pl.DT_UINT8],
    tiling: ElementwiseTiling,
):
    gates = input_tensor(gate, gate_dtype, tiling, 0)
    ups = input_tensor(up, up_dtype, tiling, 1)
    grads = input_tensor(grad, dtype, tiling, 2)
    gate_result = output_tensor(grad_gate, dtype, tiling)
    up_result = output_tensor(grad_up, dtype, tiling)
    shape = chunk_shape(Width)
    gate_ring = make_ring(shape, gate_dtype)
    up_ring = make_ring(shape, up_dtype)
    grad_ring = make_ring(shape, dtype)
    out_ring = make_ring(shape, dtype)
    x = make_scratch(shape)
    s = make_scratch(shape)
    grad_s = make_scratch(shape)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    mask = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_UINT8))

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            pl.set_validshape(s, place.shape)
            pl.set_validshape(grad_s, place.shape)
            pl.set_validshape(value, place.shape)
            fetch(x, gate_ring, gates, gate_dtype, place)
            if Activation == SILU:
                # The two gradients share one sigmoid.
                sigmoid(s, x)
                pl.mul(grad_s, s, read(grad_ring, grads, dtype, place, grad_s))
                pl.mul(value, grad_s, x)
                write(out_ring, up_result, dtype, place, value)
                # grad * s * (1 + gate * (1 - s))
                pl.neg(value, s)
                horner_step(value, 1.0, x)
                horner_step(value, 1.0, grad_s)
            else:
                pl.set_validshape(t0, place.shape)
                fetch(grad_s, grad_ring, grads, dtype, place)
                copy(value, x)
                activate(value, Activation, s, t0)
                pl.mul(value, value, grad_s)
                write(out_ring, up_result, dtype, place, value)
                differentiate(value, grad_s, x, Activation, s, t0, mask)
            pl.mul(value, value, read(up_ring, ups, up_dtype, place, x))
            write(out_ring, gate_result, dtype, place, value)
