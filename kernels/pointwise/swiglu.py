"""out = silu(gate) * up, and its gradients."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, make_ring, make_scratch, read, write
from pypto_ops.kernels.common.functions import horner_step, sigmoid, silu
from pypto_ops.kernels.tiling.elementwise import (
    ElementwiseKey,
    ElementwiseTiling,
    chunk_shape,
    input_tensor,
    locate,
    my_chunks,
    output_tensor,
)


@pl.jit(
    tiling_key=ElementwiseKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "out": "dtype"},
)
def swiglu(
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

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            pl.set_validshape(value, place.shape)
            pl.set_validshape(t0, place.shape)
            x = read(gate_ring, gates, gate_dtype, place, value)
            silu(value, x, t0)
            pl.mul(value, value, read(up_ring, ups, up_dtype, place, t0))
            write(out_ring, result, dtype, place, value)


@pl.jit(
    tiling_key=ElementwiseKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "grad": "dtype"},
)
def swiglu_backward(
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

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            pl.set_validshape(s, place.shape)
            pl.set_validshape(grad_s, place.shape)
            pl.set_validshape(value, place.shape)
            fetch(x, gate_ring, gates, gate_dtype, place)
            sigmoid(s, x)
            pl.mul(grad_s, s, read(grad_ring, grads, dtype, place, grad_s))
            pl.mul(value, grad_s, x)
            write(out_ring, up_result, dtype, place, value)

            # grad * s * (1 + gate * (1 - s)) * up
            pl.neg(value, s)
            horner_step(value, 1.0, x)
            horner_step(value, 1.0, grad_s)
            pl.mul(value, value, read(up_ring, ups, up_dtype, place, x))
            write(out_ring, gate_result, dtype, place, value)
