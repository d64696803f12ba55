"""out = silu(gate) * up, and its gradients."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import activations, chunks, elementwise
from pypto_ops.kernels.elementwise import CHUNK_BYTES


@pl.jit(
    tiling_key=elementwise.ElementwiseKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "out": "dtype"},
)
def swiglu(
    gate: pl.Ptr[pl.DT_UINT8],
    up: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: elementwise.PairTiling,
):
    gates = elementwise.like_output(gate, gate_dtype, tiling, tiling.x_batch, tiling.x_pitch)
    ups = elementwise.like_output(up, up_dtype, tiling, tiling.y_batch, tiling.y_pitch)
    result = elementwise.output_tensor(out, dtype, tiling)
    shape = elementwise.chunk_shape(Width)
    gate_ring = chunks.make_ring(shape, gate_dtype, 0, 0)
    up_ring = chunks.make_ring(shape, up_dtype, 2 * CHUNK_BYTES, 2)
    out_ring = chunks.make_ring(shape, dtype, 4 * CHUNK_BYTES, 4)
    value = chunks.make_scratch(shape, 6 * CHUNK_BYTES)
    t0 = chunks.make_scratch(shape, 7 * CHUNK_BYTES)

    with pl.section_vector():
        first, end = elementwise.my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = elementwise.locate(tiling, Width, index)
            pl.set_validshape(value, place.shape)
            pl.set_validshape(t0, place.shape)
            x = chunks.read(gate_ring, gates, gate_dtype, place, value)
            activations.gate_denominator(t0, x, activations.SILU)
            pl.div(value, x, t0)
            pl.mul(value, value, chunks.read(up_ring, ups, up_dtype, place, t0))
            chunks.write(out_ring, result, dtype, place, value)


@dataclass
class BackwardTiling(elementwise.PairTiling):
    grad_batch: int
    grad_pitch: int


@pl.jit(
    tiling_key=elementwise.ElementwiseKey,
    datatype={"gate": "gate_dtype", "up": "up_dtype", "grad": "dtype"},
)
def swiglu_backward(
    gate: pl.Ptr[pl.DT_UINT8],
    up: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    grad_gate: pl.Ptr[pl.DT_UINT8],
    grad_up: pl.Ptr[pl.DT_UINT8],
    tiling: BackwardTiling,
):
    gates = elementwise.like_output(gate, gate_dtype, tiling, tiling.x_batch, tiling.x_pitch)
    ups = elementwise.like_output(up, up_dtype, tiling, tiling.y_batch, tiling.y_pitch)
    grads = elementwise.like_output(grad, dtype, tiling, tiling.grad_batch, tiling.grad_pitch)
    gate_result = elementwise.output_tensor(grad_gate, dtype, tiling)
    up_result = elementwise.output_tensor(grad_up, dtype, tiling)
    shape = elementwise.chunk_shape(Width)
    gate_ring = chunks.make_ring(shape, gate_dtype, 0, 0)
    up_ring = chunks.make_ring(shape, up_dtype, 2 * CHUNK_BYTES, 2)
    grad_ring = chunks.make_ring(shape, dtype, 4 * CHUNK_BYTES, 4)
    out_ring = chunks.make_ring(shape, dtype, 6 * CHUNK_BYTES, 6)
    x = chunks.make_scratch(shape, 8 * CHUNK_BYTES)
    sigmoid = chunks.make_scratch(shape, 9 * CHUNK_BYTES)
    passed = chunks.make_scratch(shape, 10 * CHUNK_BYTES)
    value = chunks.make_scratch(shape, 11 * CHUNK_BYTES)

    with pl.section_vector():
        first, end = elementwise.my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = elementwise.locate(tiling, Width, index)
            pl.set_validshape(sigmoid, place.shape)
            pl.set_validshape(passed, place.shape)
            pl.set_validshape(value, place.shape)
            chunks.fetch(x, gate_ring, gates, gate_dtype, place)
            activations.gate_denominator(sigmoid, x, activations.SILU)
            pl.recip(sigmoid, sigmoid)
            pl.mul(passed, sigmoid, chunks.read(grad_ring, grads, dtype, place, passed))
            pl.mul(value, passed, x)
            chunks.write(out_ring, up_result, dtype, place, value)

            # grad * sigmoid * (1 + gate * (1 - sigmoid)) * up
            pl.neg(value, sigmoid)
            activations.horner_step(value, 1.0, x)
            activations.horner_step(value, 1.0, passed)
            pl.mul(value, value, chunks.read(up_ring, ups, up_dtype, place, x))
            chunks.write(out_ring, gate_result, dtype, place, value)
