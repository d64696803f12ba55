"""`set_stride`: gives a tensor parameter strides that are variables."""

from __future__ import annotations

from dataclasses import replace

from pypto_ops.ir.nodes import Assign, Op, Program, Tensor, Var, walk


def make_strides_variable(program: Program, tensor: Tensor, variables: tuple[Var, ...]) -> None:
    """Every transfer that names `tensor`, even earlier in a loop, then reads `variables`."""
    for call in walk(program.body):
        for name, value in call.args.items() if isinstance(call, Op) else ():
            if isinstance(value, Tensor) and is_same(value, tensor):
                call.args[name] = replace(value, strides=variables)  # type: ignore[attr-defined]
    initial = zip(variables, tensor.strides, strict=True)
    program.body[:0] = [Assign(program.body[0].location, *pair) for pair in initial]


def is_same(a: Tensor, b: Tensor) -> bool:
    return (a.pointer, *a.sizes) == (b.pointer, *b.sizes)
