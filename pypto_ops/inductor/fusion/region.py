"""A set of ATen nodes that one kernel computes, and its translation to a spec."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pypto_ops.generate import terms
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.spec import (
    DTYPE_NAMES,
    FULL,
    MAX_STEPS,
    MAX_TENSORS,
    PER_ROW,
    PRODUCT,
    Input,
    Output,
    Spec,
)
from pypto_ops.generate.terms import Leaf, Term
from pypto_ops.inductor.fusion import lowering, rows
from pypto_ops.inductor.graph.nodes import (
    Unfusable,
    is_contiguous,
    is_one,
    known_equal,
    memory_order,
    value_of,
)

aten = torch.ops.aten
_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, *_WITH_ADDEND)
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
VIEWS = (*RESHAPES, aten.alias.default, aten.detach.default, *rows.PER_ROW_VIEWS)

# The reshape node that gave a member its shape, or None if the member has the seed's shape.
Frame = Node | None


class Call(NamedTuple):
    """The arguments of `torch.ops.pypto.fused`, and the nodes that its results replace."""

    tensors: list[Node]
    sizes: list[Any]
    spec: Spec
    results: list[Node]


@dataclasses.dataclass(frozen=True)
class Region:
    """The nodes of one kernel, grown from a `seed`: a product, a pointwise node or a reduction.

    The other members have as many elements as the region's own shape, or one for each of its rows.
    """

    seed: Node
    members: dict[Node, Frame]

    @property
    def has_product(self) -> bool:
        return self.seed.target in PRODUCTS

    def is_per_row(self, node: Node) -> bool:
        return _is_per_row(node, self.seed, self.members[node])

    def is_needed_outside(self, node: Node) -> bool:
        """Views are left in the graph, so their users count as the viewed node's."""
        return any(
            user not in self.members or (user.target in VIEWS and self.is_needed_outside(user))
            for user in node.users
        )

    def without(self, node: Node) -> Region:
        return Region(self.seed, {x: frame for x, frame in self.members.items() if x is not node})

    def to_call(self) -> Call:
        """Raises `Unfusable` if one kernel cannot hold it all."""
        builder = Builder(self.seed)
        for node in sorted(self.members):
            builder.add(node, self.members[node])
            if node.target not in VIEWS and self.is_needed_outside(node):
                # Users inside the kernel must see the rounded value that is stored, because a
                # backward pass recomputes them from it.
                dtype = DTYPE_NAMES[value_of(node).dtype]
                if dtype != "bool":
                    builder.terms[node] = terms.rounded(builder.terms[node], dtype)
        results = [x for x in builder.terms if x.target not in VIEWS and self.is_needed_outside(x)]
        frames = [self.members[x] for x in results] + [x.frame for x in builder.inputs]
        views = [frame for frame in dict.fromkeys(frames) if frame is not None]
        number = [None, *views].index

        listing, outputs = terms.Listing(), []
        for node in results:
            dtype = DTYPE_NAMES[value_of(node).dtype]
            value = listing.tile(terms.unrounded(builder.terms[node], dtype))
            shape = PER_ROW if self.is_per_row(node) else FULL
            outputs.append(Output(value, dtype, number(self.members[node]), shape))
        operands = list(self.seed.args[-2:]) if self.has_product else []
        order = memory_order(value_of(self.seed)) or ()
        shapes: list[Any] = [view.args[1] for view in views]
        spec = Spec(
            product=DTYPE_NAMES[value_of(self.seed).dtype] if self.has_product else None,
            inputs=tuple(
                Input(leaf.dtype, number(x.frame), x.shape) for x, leaf in builder.inputs.items()
            ),
            constants=tuple(listing.constants),
            steps=tuple(listing.steps),
            outputs=tuple(outputs),
            ranks=tuple(len(shape) for shape in shapes),
            order=() if list(order) == sorted(order) else order,
        )
        if spec.works_by_rows:
            self._check_rows()
        _check_fit(spec)
        tensors: list[Any] = operands + [x.node for x in builder.inputs]
        return Call(tensors, [size for shape in shapes for size in shape], spec, results)

    def _check_rows(self) -> None:
        length = full_shape(self.seed, None)[-1:]
        if not all(
            known_equal(full_shape(self.seed, x)[-1:], length) for x in self.members.values()
        ):
            raise Unfusable("a reshape changes the length of the kernel's rows")


def full_shape(seed: Node, frame: Frame) -> torch.Size:
    """The shape of the members of this frame, except for the per-row ones."""
    return value_of(frame or (seed.args[0] if seed.target in rows.REDUCTIONS else seed)).shape


def _is_per_row(node: Node, seed: Node, frame: Frame) -> bool:
    is_smaller = rows.is_per_row(value_of(node).shape, full_shape(seed, frame))
    return is_smaller and seed.target not in PRODUCTS


def takes_per_row(seed: Node, node: Node, source: Node) -> bool:
    """Whether the kernel would read this operand of a full member as one value for each row."""
    can_work_by_rows = seed.target not in PRODUCTS and is_contiguous(value_of(seed))
    is_pointwise = node.target not in rows.REDUCTIONS
    return can_work_by_rows and is_pointwise and rows.is_per_row_input(source, value_of(node))


def _check_fit(spec: Spec) -> None:
    if len(spec.steps) > MAX_STEPS:
        raise Unfusable(f"a kernel has at most {MAX_STEPS} steps")
    if len(spec.inputs) + len(spec.outputs) > MAX_TENSORS or kind_of(spec).chunk is None:
        raise Unfusable("with it, the kernel's tiles would not fit the UB")


def _check_addend(node: Node) -> None:
    """Tracing accepts some addends that eager refuses. Leaving ATen's op keeps that error."""
    addend, result = value_of(node.args[0]), value_of(node)
    pairs = zip(reversed(addend.shape), reversed(result.shape), strict=False)
    fits = addend.dim() <= result.dim() and all(
        is_one(x) or known_equal([x], [y]) for x, y in pairs
    )
    if not fits or addend.dtype != value_of(node.args[1]).dtype:
        raise Unfusable("its addend does not suit the product in shape or dtype")


class Operand(NamedTuple):
    """A tensor that the kernel reads."""

    node: Node
    frame: Frame
    shape: str  # its shape class


class Builder:
    """Gives a term to each node that is added, and to each tensor that those read."""

    def __init__(self, seed: Node):
        self.terms: dict[Node, Term] = {}
        self.inputs: dict[Operand, Leaf] = {}
        self._seed = seed
        self._device = value_of(seed).device

    def add(self, node: Node, frame: Frame) -> None:
        """Raises `Unfusable` if a kernel cannot compute the node."""
        self._dtype_of(node)
        is_per_row = node.target not in rows.REDUCTIONS and _is_per_row(node, self._seed, frame)

        def term_of(arg: Any) -> Term:
            if arg in self.terms:
                return self.terms[arg]
            leaf = Leaf(f"x{len(self.inputs)}", self._dtype_of(arg))
            shape = PER_ROW if is_per_row or takes_per_row(self._seed, node, arg) else FULL
            return self.inputs.setdefault(Operand(arg, frame, shape), leaf)

        if node.target in VIEWS:
            self.terms[node] = term_of(node.args[0])
        elif node.target in _WITH_ADDEND:
            alpha, beta = (
                lowering.as_term(node.kwargs.get(name, 1), term_of) for name in ("alpha", "beta")
            )
            # A factor of zero ignores its term, NaNs and all.
            if alpha == 0:
                raise Unfusable("alpha is zero, so there is nothing to multiply")
            _check_addend(node)
            term = terms.mul(self._product(node), alpha)
            if beta != 0:
                term = terms.add(term, terms.mul(lowering.as_term(node.args[0], term_of), beta))
            self.terms[node] = term
        elif node.target in PRODUCTS:
            self.terms[node] = self._product(node)
        else:
            self.terms[node] = lowering.lower(node, term_of)

    def _product(self, node: Node) -> Leaf:
        for operand in node.args[-2:]:
            self._dtype_of(operand)
        return Leaf(PRODUCT, "fp32")

    def _dtype_of(self, node: Any) -> str:
        tensor = value_of(node)
        if tensor.dtype not in DTYPE_NAMES or tensor.layout is not torch.strided:
            kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
            raise Unfusable(f"{node} is {kind}, and kernels take dense fp32, bf16, fp16 and bool")
        if tensor.device != self._device:
            raise Unfusable(f"{node} is on {tensor.device}, and the kernel on {self._device}")
        return DTYPE_NAMES[tensor.dtype]
