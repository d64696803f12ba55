"""Atomic updates. `target` is written as `x[i, j]`, and each call returns what that held."""

from __future__ import annotations

import ast
from typing import Any

from pypto_ops.errors import CompileTypeError
from pypto_ops.frontend.builder import builder, intrinsic
from pypto_ops.ir.nodes import Op
from pypto_ops.ir.ops import threads
from pypto_ops.ir.ops.threads import Update


def _update(update: Update, target: Any, value: Any, expected: Any = 0) -> Any:
    """Emits the atomic op in place of the read that `target`'s subscript has just emitted."""
    block, written = builder().block, builder().call_syntax.args[:1]
    reads = [x for x in block if isinstance(x, Op) and x.result is target and "container" in x.args]
    if not (reads and written and isinstance(written[0], ast.Subscript)):
        raise CompileTypeError("an atomic's first argument is an element, written as x[i, j]")
    block.remove(reads[0])
    return builder().call(threads.atomic, *reads[0].args.values(), expected, value, update=update)


@intrinsic
def atomic_add(target: Any, value: Any) -> Any:
    """Adds `value` to `target`, which is written as `x[i, j]`, and returns what it held."""
    return _update(Update.Add, target, value)


@intrinsic
def atomic_sub(target: Any, value: Any) -> Any:
    """As `atomic_add`, but subtracts."""
    return _update(Update.Sub, target, value)


@intrinsic
def atomic_max(target: Any, value: Any) -> Any:
    """As `atomic_add`, but keeps the larger."""
    return _update(Update.Max, target, value)


@intrinsic
def atomic_min(target: Any, value: Any) -> Any:
    """As `atomic_add`, but keeps the smaller."""
    return _update(Update.Min, target, value)


@intrinsic
def atomic_exch(target: Any, value: Any) -> Any:
    """As `atomic_add`, but stores `value`."""
    return _update(Update.Exch, target, value)


@intrinsic
def atomic_inc(target: Any, value: Any) -> Any:
    """As `atomic_add`, but adds 1, or stores 0 if `target` has reached `value`."""
    return _update(Update.Inc, target, value)


@intrinsic
def atomic_dec(target: Any, value: Any) -> Any:
    """As `atomic_add`, but subtracts 1, or stores `value` if `target` is 0 or exceeds it."""
    return _update(Update.Dec, target, value)


@intrinsic
def atomic_and(target: Any, value: Any) -> Any:
    """As `atomic_add`, for `&`."""
    return _update(Update.And, target, value)


@intrinsic
def atomic_or(target: Any, value: Any) -> Any:
    """As `atomic_add`, for `|`."""
    return _update(Update.Or, target, value)


@intrinsic
def atomic_xor(target: Any, value: Any) -> Any:
    """As `atomic_add`, for `^`."""
    return _update(Update.Xor, target, value)


@intrinsic
def atomic_cas(target: Any, compare: Any, value: Any) -> Any:
    """As `atomic_exch`, but only if `target` has the bits of `compare`."""
    return _update(Update.CAS, target, value, compare)
