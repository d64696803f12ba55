"""`set_stride`: lets variables override the strides with which tiles reach a tensor parameter."""

from __future__ import annotations

from dataclasses import dataclass

from pypto_ops.ir import scalars
from pypto_ops.ir.nodes import Advance, Assign, Op, Program, Select, Tensor, Var, walk
from pypto_ops.ir.ops.memory import tile_axes


@dataclass
class StrideOverride:
    """The strides are those of a tile's rows and columns. Offsets keep the tensor's own."""

    tensor: Tensor
    is_set: Var
    strides: tuple[Var, Var]

    def applies_to(self, value: object) -> bool:
        own = (self.tensor.pointer, *self.tensor.sizes)
        return isinstance(value, Tensor) and (value.pointer, *value.sizes) == own

    def rewrite(self, program: Program) -> None:
        """Covers every transfer, since one may come before the `set_stride` in a loop."""
        for call in walk(program.body):
            if isinstance(call, Op) and call.definition.name in ("load", "store"):
                is_load = call.definition.name == "load"
                names = ("src_tensor", "dst_tile") if is_load else ("dst_tensor", "src_tile")
                if self.applies_to(call.args[names[0]]):
                    self._rewrite_transfer(call, *names)
        program.body.insert(0, Assign(program.body[0].location, self.is_set, scalars.scalar(False)))

    def _rewrite_transfer(self, call: Op, tensor_name: str, tile_name: str) -> None:
        tensor, zero = call.args[tensor_name], scalars.scalar(0)
        start = zero
        for offset, stride in zip(call.args["offsets"], tensor.strides, strict=True):
            start = scalars.binary("+", start, scalars.binary("*", offset, stride))
        axes = tile_axes(tensor, call.args["order"])
        sizes = tuple(map(scalars.scalar, call.args[tile_name].type.shape))
        strides = tuple(
            Select(scalars.INT64, self.is_set, override, tensor.strides[axis])
            for override, axis in zip(self.strides, axes, strict=True)
        )
        step = 1 if axes[0] < axes[1] else -1
        pointer = Advance(tensor.pointer.type, tensor.pointer, start)
        call.args[tensor_name] = Tensor(pointer, sizes[::step], strides[::step])
        call.args.update(offsets=(zero, zero), order=(0, 1)[::step])
