"""Finds a matrix product in an ATen graph, and the run of adds that can join its kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.inductor.spec import DTYPE_NAMES, MAX_INPUTS, MAX_STEPS, Input, Spec, Step

aten = torch.ops.aten
_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, *_WITH_ADDEND)
_VIEWS = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_FUNCTIONS: dict[Any, str] = {
    aten.add.Tensor: "add",
    aten.add.Scalar: "add",
    aten.sub.Tensor: "sub",
    aten.sub.Scalar: "sub",
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
}
_DEVICES = ("cpu",)


class Unfusable(Exception):
    """Carries the reason why a node is left to Inductor."""


@dataclass(frozen=True, eq=False)
class _Term:
    """The product, or a function of it. An operand is a term, a tensor's node, or a constant."""

    function: str = "product"
    left: Any = None
    right: Any = None


@dataclass
class Match:
    nodes: list[Node]  # the product first
    a: Node
    b: Node
    term: _Term
    view: Node | None = None  # the last change of shape among `nodes`
    inputs: dict[tuple[Node, bool], Input] = field(default_factory=dict)
    stopped_at: tuple[Node, str] | None = None

    def spec(self) -> Spec:
        numbers: dict[Any, int] = {key: i for i, key in enumerate(self.inputs, start=1)}
        steps: list[Step] = []

        def number(operand: Any) -> int:
            if operand not in numbers and operand.function != "product":
                left, right = number(operand.left), operand.right
                right = right if isinstance(right, float) else number(right)
                steps.append(Step(operand.function, left, right))
                numbers[operand] = len(self.inputs) + len(steps)
            return numbers.get(operand, 0)

        number(self.term)
        dtypes = (DTYPE_NAMES[value_of(node).dtype] for node in (self.a, self.nodes[-1]))
        return Spec(next(dtypes), tuple(self.inputs.values()), tuple(steps), next(dtypes))


def value_of(node: Node) -> torch.Tensor:
    return node.meta["val"]


def match_product(product: Node) -> Match:
    """Raises `Unfusable` if not even the product itself can be claimed."""
    a, b = product.args[-2:]
    assert isinstance(a, Node) and isinstance(b, Node)
    for operand in (a, b):
        _check_tensor(operand, product)
    match = Match([product], a, b, _Term())
    if product.target in _WITH_ADDEND:
        alpha, beta = (_constant(product.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        if alpha == 0:
            raise Unfusable("alpha is zero, so there is nothing to multiply")
        match.term = _scaled(match.term, alpha)
        if beta != 0:  # with beta zero the addend is ignored, NaNs and all
            addend = _operand(match, product.args[0], product, is_viewed=False)
            match.term = _Term("add", match.term, _scaled(addend, beta))
    while _extend(match):
        pass
    return match


def _extend(match: Match) -> bool:
    views: list[Node] = []
    last = match.nodes[-1]
    while len(last.users) == 1 and (user := next(iter(last.users))).target in _VIEWS:
        views.append(last := user)
    node = next((user for user in last.users if user.target in _FUNCTIONS), None)
    if node is None:
        return False
    inputs = dict(match.inputs)
    try:
        if len(last.users) > 1:
            raise Unfusable(f"{last.name} has other users")
        if views and any(is_viewed for _, is_viewed in match.inputs):
            raise Unfusable("the product has already changed shape once between adds")
        if 2 * len(match.nodes) + 4 > MAX_STEPS:
            raise Unfusable(f"an epilogue has at most {MAX_STEPS} steps")
        match.term = _apply(match, node, last, is_viewed=bool(views or match.view))
    except Unfusable as reason:
        match.inputs, match.stopped_at = inputs, (node, str(reason))
        return False
    match.view = views[-1] if views else match.view
    match.nodes += [*views, node]
    return True


def _apply(match: Match, node: Node, last: Node, is_viewed: bool) -> _Term:
    _check_tensor(node, match.a)
    result, before = value_of(node), value_of(last)
    padded = (1,) * (result.dim() - before.dim()) + before.shape
    if not all(statically_known_true(x == y) for x, y in zip(padded, result.shape, strict=True)):
        raise Unfusable("it broadcasts the product to a larger shape")
    if not result.is_contiguous():
        raise Unfusable("its result is not laid out row by row")

    left, right = (
        match.term if arg is last else _operand(match, arg, node, is_viewed)
        for arg in node.args[:2]
    )
    function = _FUNCTIONS[node.target]
    alpha = _constant(node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1))
    right = _scaled(right, alpha)
    if not isinstance(left, float):
        return _Term(function, left, right)
    # Ops take a scalar only on the right.
    return (
        _Term("add", _scaled(right, -1.0), left)
        if function == "sub"
        else _Term(function, right, left)
    )


def _operand(match: Match, arg: Any, user: Node, is_viewed: bool) -> Any:
    if not isinstance(arg, Node) or not isinstance(value_of(arg), torch.Tensor):
        return _constant(arg)
    _check_tensor(arg, user)
    match.inputs[arg, is_viewed] = Input(DTYPE_NAMES[value_of(arg).dtype], is_viewed)
    if len(match.inputs) > MAX_INPUTS:
        raise Unfusable(f"an epilogue reads at most {MAX_INPUTS} tensors")
    return arg, is_viewed


def _scaled(operand: Any, factor: float) -> Any:
    if isinstance(operand, float):
        return operand * factor
    return operand if factor == 1 else _Term("mul", operand, factor)


def _constant(value: Any) -> float:
    if not isinstance(value, int | float):
        raise Unfusable(f"the scalar {value} is not a real number known at compile time")
    return float(value)


def _check_tensor(node: Node, beside: Node) -> None:
    tensor = value_of(node)
    if tensor.dtype not in DTYPE_NAMES:
        raise Unfusable(f"{node.name} is {tensor.dtype}, and kernels take fp32, bf16 and fp16")
    if tensor.device.type not in _DEVICES or tensor.device != value_of(beside).device:
        raise Unfusable(f"{node.name} is on {tensor.device}, where this kernel would not run")
