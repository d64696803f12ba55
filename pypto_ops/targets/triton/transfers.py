"""Lowers the ops that move data. Each function's parameters are named as its op's are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pypto_ops.ir.dtypes import FLOATS, DataType, size_of
from pypto_ops.ir.enums import AccToVecMode, AtomicType, MemorySpace, ReluPreMode, TensorLayout
from pypto_ops.ir.ops.fixpipe import DUAL_MODES
from pypto_ops.ir.ops.memory import inserts, mirrors
from pypto_ops.ir.tile_type import elements_per_block
from pypto_ops.targets.triton import symbolic, values
from pypto_ops.targets.triton.code import Line, Shape, Text, Value
from pypto_ops.targets.triton.operands import FP32, HALVES, Extent, Site, retyped, widened
from pypto_ops.targets.triton.printer import typed
from pypto_ops.targets.triton.steps import FIRST_VECTOR, SECOND_VECTOR, Tensor, Tile, refusal
from pypto_ops.targets.triton.symbolic import ONE, ZERO, Scalar, constant

_S, _L = MemorySpace, TensorLayout
_PATHS = {
    (_S.Mat, _S.Left),
    (_S.Mat, _S.Right),
    (_S.Mat, _S.Bias),
    (_S.Vec, _S.Vec),
    (_S.Vec, _S.Mat),
}
_FRACTAL = (_L.NZ, _L.ZN)
_TRANSPOSED_LAYOUTS = {_L.ND: _L.DN, _L.DN: _L.ND, _L.NZ: _L.ZN, _L.ZN: _L.NZ}
# Different threads may touch one address, so they must be kept in program order.
_BARRIER = Text("tl.debug_barrier()")


def _pointer(site: Site, tensor: Tensor, dtype: DataType, elements: Scalar) -> Text:
    pointer: Any = site.traits.pointers[tensor.position]
    if tensor.byte_offset is not ZERO:
        pointer = Text("({}.to(tl.pointer_type(tl.int8)) + {})", pointer, tensor.byte_offset)
    pointer = Text("{}.to(tl.pointer_type({}))", pointer, dtype, name="pointer")
    return pointer if elements is ZERO else Text("{} + {}", pointer, elements)


class _Window:
    """The elements of a tensor that a transfer touches."""

    def __init__(self, site: Site, tensor: Tensor, offsets: Any, order: Any, dtype: DataType):
        self.site, self.tensor, self.offsets, self.dtype = site, tensor, offsets, dtype
        self.axes = order or (len(offsets) - 2, len(offsets) - 1)
        self.strides = [tensor.strides[axis] if axis >= 0 else ZERO for axis in self.axes]

    def pointers(self, shape: Shape, row: Scalar = ZERO, col: Scalar = ZERO) -> Text:
        strides = list(self.tensor.strides)
        if self.tensor.layout is _L.NZ:
            strides[-2:] = ZERO, ZERO
        start = sum(map(Scalar.__mul__, self.offsets, strides), ZERO)
        if self.tensor.layout is _L.NZ:
            inside = self._in_fractals(shape, row + self.offsets[-2], col + self.offsets[-1])
        else:
            start += row * self.strides[0] + col * self.strides[1]
            inside = self._strided(shape)
        return Text("{} + {}", _pointer(self.site, self.tensor, self.dtype, start), inside)

    def _strided(self, shape: Shape) -> Text:
        """The tile's start is found in 64 bits, and the steps within it in 32 if they fit."""
        used = [axis for axis in (0, 1) if shape[axis] > 1] or [1]
        reach = sum((self.strides[axis] * shape[axis] for axis in used), ZERO)
        fits_32_bits = self.site.facts.ask(reach < 2**31)
        terms = []
        for axis in used:
            index, stride = values.indices(shape, axis), self.strides[axis]
            if fits_32_bits:
                terms.append(
                    index if stride is ONE else Text("{} * {}", index, values.narrow_index(stride))
                )
            else:
                terms.append(Text("{}.to(tl.int64) * {}", index, stride))
        return Text(" + ".join(["{}"] * len(terms)), *terms, name="steps")

    def _in_fractals(self, shape: Shape, row: Scalar, col: Scalar) -> Text:
        width = elements_per_block(self.dtype)
        rows, cols = (
            Text("({}.to(tl.int64) + {})", values.indices(shape, axis), start)
            for axis, start in enumerate((row, col))
        )
        form = "({1} // {2} * {3} + {0}) * {2} + {1} % {2}"
        return Text(form, rows, cols, width, self.tensor.sizes[-2], name="steps")


def load(site: Site, dst_tile: Tile, src_tensor: Tensor, offsets: Any, order: Any) -> None:
    dtype, extent = dst_tile.type.dtype, (dst_tile.rows, dst_tile.cols)
    window = _Window(site, src_tensor, offsets, order, dtype)
    is_read_only = src_tensor.position not in site.traits.aliased
    zero = "0.0" if dtype.is_float() else "0"

    def loaded(row: Scalar, col: Scalar, shape: Shape) -> Value:
        stops, starts = (extent[0] - row, extent[1] - col), (ZERO - row, ZERO - col)
        text = Text("tl.load({})", window.pointers(shape, row, col))
        if tests := values.within(shape, site.facts, stops, starts):
            text = Text("tl.load({}, {}, {})", text.operands[0], values.all_of(tests), zero)
        recompute = loaded if is_read_only else None
        return site.code.value(
            dst_tile.name, dtype, shape, text, zero_outside=stops, recompute=recompute
        )

    shape = site.shape(dst_tile)
    is_plain = dst_tile.type.target_memory is _S.Vec and src_tensor.layout is _L.ND
    if is_plain and min(shape) > 1 and site.facts.ask(symbolic.equal(window.strides[0], 0)):
        # A row that is broadcast, such as a bias, is loaded once, which saves registers.
        text = Text("tl.broadcast_to({}[None, :], {})", loaded(ZERO, ZERO, (1, shape[1])), shape)
        site.write(dst_tile, extent, site.code.value(dst_tile.name, dtype, shape, text))
    else:
        site.write(dst_tile, extent, loaded(ZERO, ZERO, shape))


def _apply_fixpipe(site: Site, value: Value, dtype: DataType, relu: ReluPreMode | None) -> Value:
    """Applies the ReLU and the conversion that an accumulator gets as it leaves L0C."""
    text: Any = value
    if relu is ReluPreMode.NormalRelu:
        text = Text("tl.where({0} < 0, 0, {0})", text)
    if dtype is not value.dtype:
        if value.dtype not in FLOATS or dtype not in FLOATS:
            raise refusal(f"a transfer that converts {value.dtype} to {dtype}")
        text = Text("{}.to({})", text, dtype)
    return value if text is value else site.code.value(value.name, dtype, value.shape, text)


def _write_out(site: Site, tensor: Tensor, text: Text) -> None:
    if tensor.position in site.traits.aliased:
        site.code.effect(_BARRIER)
    site.code.effect(text)
    site.code.effect(_BARRIER)


def store(
    site: Site,
    dst_tensor: Tensor,
    src_tile: Tile,
    offsets: Any,
    relu_pre_mode: ReluPreMode | None,
    order: Any,
    atomic: AtomicType,
    phase: Any,
) -> None:
    dtype, extent, shape = dst_tensor.dtype, (src_tile.rows, src_tile.cols), site.shape(src_tile)
    value: Any = site.read(src_tile, extent, shape)
    if src_tile.type.target_memory is _S.Acc:
        value = _apply_fixpipe(site, value, dtype, relu_pre_mode)
    elif atomic is AtomicType.AtomicNone:
        dtype = value.dtype  # a store copies bits
    elif dtype is not value.dtype:
        value = Text("{}.to({}, bitcast=True)", value, dtype)
    form = "tl.store({}, {}, {})"
    if atomic is not AtomicType.AtomicNone:
        if atomic is not AtomicType.AtomicAdd or dtype not in (FP32, DataType.FP16, DataType.INT32):
            raise refusal(f"{atomic.name} on {dtype}")
        form = 'tl.atomic_add({}, {}, {}, sem="relaxed")'
    tests = values.within(shape, site.facts, extent)
    pointers = _Window(site, dst_tensor, offsets, order, dtype).pointers(shape)
    _write_out(
        site, dst_tensor, Text(form, pointers, value, values.all_of(tests) if tests else None)
    )


def _transposed(tile: Tile) -> Tile:
    """The tile that has the same bytes, and holds the transpose."""
    transposed = retyped(
        tile, layout=_TRANSPOSED_LAYOUTS[tile.type.layout], shape=tile.type.shape[::-1]
    )
    return replace(transposed, row=tile.col, col=tile.row, rows=tile.cols, cols=tile.rows)


def move(
    site: Site,
    dst_tile: Tile,
    src_tile: Tile,
    offset: Any,
    acc_to_vec_mode: AccToVecMode | None,
    relu_pre_mode: ReluPreMode | None,
    phase: Any,
) -> None:
    if offset is None and mirrors(dst_tile.type, src_tile.type):
        src_tile = _transposed(src_tile)
    to, source = dst_tile.type.target_memory, src_tile.type.target_memory
    places_inside = offset is not None and inserts(dst_tile.type, src_tile.type)
    # A move out of L0C or the UB has its source's extent, and one into L0 its destination's.
    is_whole = acc_to_vec_mode in DUAL_MODES or (offset is None and source is not _S.Mat)
    measure = src_tile if places_inside or is_whole else dst_tile
    extent, at = (measure.rows, measure.cols), offset or (ZERO, ZERO)
    if (source, to) == (_S.Acc, _S.Vec):
        for owner, start, part in _shares(site, extent, acc_to_vec_mode):
            corner = (at[0] + start[0], at[1] + start[1])
            value = site.read(src_tile, part, site.shape(dst_tile, part), corner)
            value = _apply_fixpipe(site, value, dst_tile.type.dtype, relu_pre_mode)
            site.write(replace(dst_tile, owners=(owner,)), part, value)
    elif (source, to) not in _PATHS:
        raise refusal(f"a move from {source.name} to {to.name}")
    elif places_inside:
        insert(site, dst_tile, src_tile, offset)
    else:
        if offset is None and to is _S.Vec:
            extent = (
                site.facts.minimum(extent[0], dst_tile.rows),
                site.facts.minimum(extent[1], dst_tile.cols),
            )
        value = site.read(src_tile, extent, site.shape(dst_tile, extent), at)
        site.write(dst_tile, extent, _apply_fixpipe(site, value, dst_tile.type.dtype, None))


def _shares(
    site: Site, extent: Extent, mode: AccToVecMode | None
) -> list[tuple[int, Extent, Extent]]:
    """Each vector core that gets a part of an accumulator, with that part's start and extent."""
    if mode not in DUAL_MODES:
        owner = SECOND_VECTOR if mode is AccToVecMode.SingleModeVec1 else FIRST_VECTOR
        return [(owner, (ZERO, ZERO), extent)]
    facts, (rows, cols) = site.facts, extent
    if mode is AccToVecMode.DualModeSplitM:
        half = facts.divide("//", rows + 1, constant(2))
        return [
            (FIRST_VECTOR, (ZERO, ZERO), (half, cols)),
            (SECOND_VECTOR, (half, ZERO), (rows - half, cols)),
        ]
    half = facts.minimum(facts.divide("//", cols + 31, constant(32)) * 16, cols)
    return [
        (FIRST_VECTOR, (ZERO, ZERO), (rows, half)),
        (SECOND_VECTOR, (ZERO, half), (rows, cols - half)),
    ]


def insert(site: Site, dst_tile: Tile, src_tile: Tile, offset: Any) -> None:
    kind, layout = dst_tile.type, src_tile.type.layout
    if (src_tile.type.target_memory, kind.target_memory) not in _PATHS:
        raise refusal(f"an insert from {src_tile.type} into {kind}")
    if layout in _FRACTAL and kind.target_memory is _S.Mat and kind.layout is not layout:
        # Fractals are not converted, so the destination is addressed as its own transpose.
        dst_tile = _transposed(dst_tile)
    extent = (src_tile.rows, src_tile.cols)
    value = site.read(src_tile, extent, site.shape(src_tile))
    site.write(dst_tile, extent, _apply_fixpipe(site, value, kind.dtype, None), offset)


def _element_of(site: Site, tile: Tile, offset: Scalar) -> Extent:
    if tile.type.layout not in (_L.ND, _L.DN):
        raise refusal(f"access by element to a {tile.type} tile")
    is_by_rows = tile.type.layout is _L.ND
    length = constant(tile.type.shape[is_by_rows])
    line, item = (site.facts.divide(op, offset, length) for op in ("//", "%"))
    return (line, item) if is_by_rows else (item, line)


def _element_type(container: Tensor | Tile) -> DataType:
    dtype = container.dtype if isinstance(container, Tensor) else container.type.dtype
    if dtype.is_float() and size_of(dtype) == 1:
        raise refusal(f"access by element to {dtype}")
    return dtype


def getval(site: Site, container: Tensor | Tile, offset: Scalar) -> None:
    dtype = _element_type(container)
    if isinstance(container, Tensor):
        text = widened(Text("tl.load({})", _pointer(site, container, dtype, offset)), dtype)
    else:
        value = site.read(container, (ONE, ONE), (1, 1), _element_of(site, container, offset))
        text = Text("tl.reduce({}, 0, plus)", widened(value, dtype))
    site.code.block.append(Line(site.call.result, text))


def setval(site: Site, container: Tensor | Tile, offset: Scalar, value: Scalar) -> None:
    dtype = _element_type(container)
    item = typed(symbolic.convert(value, FP32 if dtype.is_float() else dtype))
    item = Text("{}.to({})", item, dtype) if dtype in HALVES else item
    if isinstance(container, Tensor):
        pointer = _pointer(site, container, dtype, offset)
        _write_out(site, container, Text("tl.store({}, {})", pointer, item))
    else:
        element = values.filled(site.code, container.name, dtype, (1, 1), item)
        site.write(container, (ONE, ONE), element, _element_of(site, container, offset))
