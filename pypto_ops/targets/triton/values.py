"""Makes, masks and reshapes values. Their sides are powers of two, as Triton needs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pypto_ops.ir.dtypes import DataType
from pypto_ops.targets.triton import symbolic
from pypto_ops.targets.triton.code import Builder, Shape, Text, Value
from pypto_ops.targets.triton.facts import Facts, upper_bound
from pypto_ops.targets.triton.symbolic import ZERO, Scalar


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def capacity(extent: Scalar, limit: int, least: int, facts: Facts) -> int:
    """The side of a value that holds `extent` elements of a tile that has `limit`.

    If launch values keep the extent well short of the limit, the value is only as large as that.
    """
    most, size = upper_bound(extent), least
    while size < limit and (most is None or not facts.ask(most <= size)):
        size *= 2
    return size


def axes(shape: Shape) -> tuple[int, ...]:
    return shape if min(shape) > 1 else (max(shape),)


def as_matrix(value: Value) -> Text | Value:
    if min(value.shape) > 1:
        return value
    return Text("{}[None, :]" if value.shape[0] == 1 else "{}[:, None]", value)


def narrow_index(index: Scalar) -> Scalar:
    return symbolic.convert(index, DataType.INT32)


def indices(shape: Shape, axis: int) -> Text:
    """Each element's row or column, in a form that broadcasts to `shape`."""
    spread = "" if min(shape) == 1 else "[None, :]" if axis else "[:, None]"
    return Text(f"tl.arange(0, {shape[axis]}){spread}", name="col" if axis else "row")


def within(shape: Shape, facts: Facts, stops: Any, starts: Any = (ZERO, ZERO)) -> list[Text]:
    """The tests that an element lies in a rectangle. None is needed for a side that is full."""
    tests = []
    for axis, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        for sign, edge, is_idle in ((">=", start, start <= 0), ("<", stop, stop >= shape[axis])):
            if not facts.ask(is_idle):
                operands = (indices(shape, axis), sign, narrow_index(edge))
                tests.append(Text("{} {} {}", *operands, name="inside"))
    return tests


def all_of(tests: list[Any]) -> Text:
    return Text(" & ".join(["{}"] * len(tests)), *tests)


def filled(code: Builder, name: str, dtype: DataType, shape: Shape, item: Any) -> Value:
    text = Text("tl.full({}, {}, {})", axes(shape), item, dtype)

    def recompute(row: Scalar, col: Scalar, part: Shape) -> Value:
        return filled(code, name, dtype, part, item)

    return code.value(name, dtype, shape, text, recompute=recompute)


def undefined(code: Builder, dtype: DataType, shape: Shape) -> Value:
    value = filled(code, "unset", dtype, shape, 0)
    value.is_undefined = True
    return value


def where(code: Builder, tests: list[Any], inside: Value, outside: Any) -> Value:
    if not tests:
        return inside
    text = Text("tl.where({}, {}, {})", all_of(tests), inside, outside)
    return code.value(inside.name, inside.dtype, inside.shape, text)


def transposed(code: Builder, value: Value) -> Value:
    shape, zeros = value.shape[::-1], value.zero_outside and value.zero_outside[::-1]
    if min(shape) == 1:
        return replace(value, shape=shape, zero_outside=zeros, recompute=None, same_as=value.root)
    text = Text("tl.trans({})", value)
    known = {"zero_outside": zeros, "is_undefined": value.is_undefined}
    return code.value(value.name, value.dtype, shape, text, **known)


def part_of(
    code: Builder, value: Value, shape: Shape, row: Scalar = ZERO, col: Scalar = ZERO
) -> Value:
    """The `shape` that starts at `row` and `col`. What lies outside `value` is left undefined."""
    if value.shape == shape and row is col is ZERO:
        return value
    if value.is_undefined:
        return undefined(code, value.dtype, shape)
    if value.recompute:
        recompute, part = value.recompute, value.recompute(row, col, shape)
        part.recompute = lambda down, across, shape: recompute(row + down, col + across, shape)
        return part
    is_bits = value.dtype is DataType.BOOL
    text: Any = Text("{}.to(tl.int8)", as_matrix(value)) if is_bits else as_matrix(value)
    for axis, start in enumerate((row, col)):
        if shape[0] == 1 and start is ZERO and value.shape[axis] < shape[axis]:
            # A line is made longer by repeating it. After a gather it would spill from registers.
            copies = (shape[1] // value.shape[1], value.shape[1])
            text = Text("tl.reshape(tl.broadcast_to({}, {}), {})", text, copies, shape)
        elif value.shape[axis] != shape[axis] or start is not ZERO:
            text = Text("shifted({}, {}, {}, {})", text, narrow_index(start), shape[axis], axis)
    if min(shape) == 1:
        text = Text("tl.reshape({}, {})", text, axes(shape))
    return code.value(value.name, value.dtype, shape, Text("{} != 0", text) if is_bits else text)
