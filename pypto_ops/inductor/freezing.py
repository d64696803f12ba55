"""`options={"freezing": True}`: weights are packed once, so the user must not change them."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakTensorKeyDictionary

from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.graph.calls import is_plain, name_of
from pypto_ops.inductor.graph.nodes import value_of
from pypto_ops.planning.policy.base import MAX_GEMM_TILE
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.frozen import PackedWeight, Packer
from pypto_ops.targets.host.toolchain import uses_amx

# The position of the weight, and whether it is stored as [N, K].
_PRODUCTS = {"matmul": (1, False), "addmm": (2, False), "linear": (1, True)}
_FEW_ROWS = 8  # a product with no more rows reads its weight unpacked
_AMX_FP32_SIZE = 32  # with M, K or N below this, `amx::suits` seldom holds


class _Form(NamedTuple):
    is_transposed: bool  # by the products that take the weight
    for_amx: bool


class _LastCall(NamedTuple):
    addresses: list[tuple[int, int]]  # of each parameter, and of its data
    packed: list[weakref.ref[PackedWeight]]


# By engine and form, then by parameter: Dynamo runs one graph for every module of a kind.
_packed: dict[tuple[Path, _Form], WeakTensorKeyDictionary] = defaultdict(WeakTensorKeyDictionary)


def find_weights(module: GraphModule, inputs: Sequence[Any]) -> list[tuple[int, _Form]]:
    """The inputs to pack: the position of each, and its form."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    chosen = [
        (i, form)
        for i, node in enumerate(placeholders)
        if _is_weight(node, inputs[i])
        for form in _forms(node)
    ]
    return (
        chosen if chosen and not torch.is_grad_enabled() and target_for("cpu").name == "cpu" else []
    )


def with_frozen_weights(
    compiled: Callable[..., Any], chosen: list[tuple[int, _Form]]
) -> Callable[..., Any]:
    packer = Packer()

    def packed(weight: torch.Tensor, form: _Form) -> PackedWeight:
        known = _packed[packer.engine_path, form]
        if (result := known.get(weight)) is None or result.address != weight.data_ptr():
            matrix = weight.t() if form.is_transposed else weight
            result = known[weight] = packer.pack(matrix, form.for_amx)
        return result

    positions, last = [i for i, _ in chosen], _LastCall([], [])

    def run(*args: Any) -> Any:
        nonlocal last
        addresses = [(id(args[i]), args[i].data_ptr()) for i in positions]
        # A packed weight dies with its parameter, so neither address can have passed to another.
        last_addresses, references = last
        weights: list[Any] = [reference() for reference in references]
        if addresses != last_addresses or not all(weights):
            weights = [packed(args[i], form) for i, form in chosen]
            last = _LastCall(addresses, list(map(weakref.ref, weights)))
        with packer.using(weights):
            return compiled(*args)

    return run


def _is_weight(node: Node, value: Any) -> bool:
    return (
        isinstance(value, torch.nn.Parameter)
        and is_plain(node)
        and all(type(size) is int and size > 1 for size in value_of(node).shape)
        and value.is_cpu
        and value.dtype in FLOAT_NAMES
        and value.dim() == 2
        and (value.is_contiguous() or value.t().is_contiguous())
    )


def _forms(weight: Node) -> set[_Form]:
    """The packed forms of this weight that would speed up the products which use it."""
    found = set()
    for user in weight.users:
        if name_of(user) not in _PRODUCTS or not is_plain(user):
            continue
        position, is_transposed = _PRODUCTS[name_of(user)]
        result = value_of(user)
        rows = result.shape[:-1].numel() if _is_fixed(result) else math.inf
        is_cast = result.dtype is not value_of(weight).dtype  # by autocast, at every call
        is_operand = user.args[position : position + 1] == (weight,)
        if is_operand and not is_cast and (form := _form(rows, value_of(weight), is_transposed)):
            found.add(form)
    return found


def _form(rows: float, weight: torch.Tensor, is_transposed: bool) -> _Form | None:
    """None if a product of so many rows is as quick with the weight unpacked."""
    if rows <= _FEW_ROWS:
        return None
    is_small = weight.dtype is torch.float32 and min(rows, *weight.shape) < _AMX_FP32_SIZE
    if is_small or not uses_amx(FROM_TORCH[weight.dtype]):
        return _Form(is_transposed, for_amx=False)
    if weight.size(int(is_transposed)) <= min(rows, MAX_GEMM_TILE):
        return None  # `amx::multiply` reads strips only if K exceeds a tile's rows
    if weight.is_contiguous() == is_transposed:
        gains = weight.dtype is not torch.bfloat16  # which AMX reads in place from [N, K]
    else:
        gains = rows <= MAX_GEMM_TILE  # or else tiles share what they pack from [K, N]
    return _Form(is_transposed, for_amx=True) if gains else None


def _is_fixed(tensor: torch.Tensor) -> bool:
    return all(type(size) is int for size in tensor.shape)
