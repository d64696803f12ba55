"""A set of ATen nodes that one kernel computes, and its translation to a spec."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true

from pypto_ops.generate import terms
from pypto_ops.generate.kinds import kind_of
from pypto_ops.generate.spec import (
    DTYPE_NAMES,
    DTYPES,
    FULL,
    INTEGER_NAMES,
    MAX_RANK,
    MAX_STEPS,
    MAX_TENSORS,
    PER_ROW,
    PRODUCT,
    SCALAR,
    Input,
    Output,
    Spec,
)
from pypto_ops.generate.terms import Leaf, Symbol, Term
from pypto_ops.inductor.fusion import factories, lowering, operands, rows, trigonometry
from pypto_ops.inductor.graph.nodes import (
    Unfusable,
    is_contiguous,
    is_one,
    known_equal,
    memory_order,
    value_of,
)
from pypto_ops.runtime.selection import chosen_name

aten = torch.ops.aten
_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, *_WITH_ADDEND)
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
VIEWS = (*RESHAPES, aten.alias.default, aten.detach.default, *rows.PER_ROW_VIEWS)

# The reshape node that gave a member its shape, or None if the member has the seed's shape.
Frame = Node | None


class Call(NamedTuple):
    """The arguments of `torch.ops.pypto.fused`, and the nodes that its results replace."""

    tensors: list[Node | None]  # None for one that only has to give frame 0 its shape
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
        tensors: list[Any] = list(self.seed.args[-2:]) if self.has_product else []
        tensors += [x.node for x in builder.inputs]
        inputs = [Input(x.dtype, number(key.frame), key.shape) for key, x in builder.inputs.items()]
        own, in_frame_0 = full_shape(self.seed, None), [x for x in builder.inputs if not x.frame]
        if not self.has_product and not operands.covers([x.node for x in in_frame_0], own):
            for size in own:
                operands.source_of(size, self.seed)
            tensors.append(None)
            inputs.append(Input("bool", 0, SCALAR))
        order = memory_order(value_of(self.seed)) or ()
        shapes: list[Any] = [view.args[1] for view in views]
        spec = Spec(
            product=DTYPE_NAMES[value_of(self.seed).dtype] if self.has_product else None,
            inputs=tuple(inputs),
            constants=tuple(listing.constants),
            steps=tuple(listing.steps),
            outputs=tuple(outputs),
            ranks=tuple(len(shape) for shape in shapes),
            order=() if list(order) == sorted(order) else order,
        )
        if spec.works_by_rows and not self._keeps_rows():
            raise Unfusable("a reshape changes the length of the kernel's rows")
        if spec.integers and (self.has_product or _is_for_triton(value_of(self.seed).device)):
            raise Unfusable("it needs integers, which an epilogue and a kernel on a GPU lack")
        _check_fit(spec)
        sizes = [size for shape in shapes for size in shape]
        nodes = {symbol: node for node, symbol in builder.symbols.items()}
        return Call(tensors, sizes + [nodes[x] for x in listing.symbols], spec, results)

    def _keeps_rows(self) -> bool:
        length = full_shape(self.seed, None)[-1:]
        shapes = (full_shape(self.seed, frame) for frame in self.members.values())
        return all(known_equal(shape[-1:], length) for shape in shapes)


def full_shape(seed: Node, frame: Frame) -> torch.Size:
    """The shape of the members of this frame, except for the per-row ones."""
    return value_of(frame or (seed.args[0] if seed.target in rows.REDUCTIONS else seed)).shape


def _is_per_row(node: Node, seed: Node, frame: Frame) -> bool:
    is_smaller = rows.is_per_row(value_of(node).shape, full_shape(seed, frame))
    return is_smaller and seed.target not in PRODUCTS


def takes_per_row(seed: Node, node: Node, source: Node) -> bool:
    """Whether the kernel would read this operand of a full member as one value for each row."""
    is_pointwise = _can_work_by_rows(seed) and node.target not in rows.REDUCTIONS
    return is_pointwise and rows.is_per_row_input(source, value_of(node))


def _can_work_by_rows(seed: Node) -> bool:
    return seed.target not in PRODUCTS and is_contiguous(value_of(seed))


def _check_fit(spec: Spec) -> None:
    if max((len(spec.order), *spec.ranks)) > MAX_RANK:
        raise Unfusable(f"a kernel's tensors have at most {MAX_RANK} axes")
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
        self.symbols: dict[Node, Symbol] = {}
        self._seed = seed
        self._device = value_of(seed).device

    def add(self, node: Node, frame: Frame) -> None:
        """Raises `Unfusable` if a kernel cannot compute the node."""
        self._dtype_of(node)
        is_per_row = node.target not in rows.REDUCTIONS and _is_per_row(node, self._seed, frame)

        def term_of(arg: Any) -> Term:
            if arg in self.terms:
                return self.terms[arg]
            if isinstance(value_of(arg), torch.SymInt):
                return self._symbol(arg)
            if operands.is_host_scalar(arg, self._device) and node.target not in lowering.CASTS:
                dtype, shape = self._name_of(operands.dtype_on_device(arg), arg), SCALAR
            elif not isinstance(value_of(arg), torch.Tensor):
                raise Unfusable(f"the scalar {arg} is not a number")
            elif not is_per_row and (arange := self._arange(node, arg)):
                return lowering.lower(arange, term_of)
            else:
                dtype, shape = self._dtype_of(arg), self._class_of(node, arg, is_per_row)
            leaf = Leaf(f"x{len(self.inputs)}", dtype, shape == SCALAR)
            return self.inputs.setdefault(Operand(arg, frame, shape), leaf)

        if node.target in (aten.sin.default, aten.cos.default):
            self._check_integers(f"{node} needs integers")
            if guard_or_true(value_of(node).numel() > trigonometry.MAX_ELEMENTS):
                raise Unfusable(f"kernels take at most {trigonometry.MAX_ELEMENTS} angles")
        if node.target in factories.ARANGES:
            rows.check_length(value_of(node).size(0))
        if node.target in VIEWS:
            self.terms[node] = term_of(node.args[0])
        elif node.target in _WITH_ADDEND:
            if any(isinstance(x, Node) for x in node.kwargs.values()):
                raise Unfusable("its factor is not known at compile time, and may be zero")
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

    def _symbol(self, node: Node) -> Leaf:
        """Beside a product there are no integers, so there it is passed as a real."""
        dtype = "fp32" if self._seed.target in PRODUCTS else self._name_of(torch.int64, node)
        return self.symbols.setdefault(node, Symbol(node.name, dtype, is_scalar=True))

    def _arange(self, node: Node, source: Node) -> Node | None:
        """The `arange` behind this operand, if the kernel can count for itself."""
        if not (_can_work_by_rows(self._seed) and lowering.is_pointwise(node)):
            return None
        try:
            self._dtype_of(source)
            self._name_of(torch.int64, source)
            if arange := factories.arange_along_rows(source, value_of(node)):
                factories.start_and_step(arange)
                rows.check_length(value_of(arange).size(0))
        except Unfusable:
            return None
        return arange

    def _class_of(self, node: Node, source: Node, is_per_row: bool) -> str:
        if operands.is_one_number(source) and not all(map(is_one, full_shape(self._seed, None))):
            return SCALAR
        if self._seed.target in PRODUCTS:
            result = value_of(node)
            keeps_rows = known_equal(result.shape[-1:], value_of(self._seed).shape[-1:])
            is_per_row = keeps_rows and rows.is_per_row_input(source, result)
        return PER_ROW if is_per_row or takes_per_row(self._seed, node, source) else FULL

    def _dtype_of(self, node: Any) -> str:
        tensor = value_of(node)
        if tensor.layout is not torch.strided:
            raise Unfusable(f"{node} is {tensor.layout}, and kernels take dense tensors")
        if tensor.device != self._device:
            raise Unfusable(f"{node} is on {tensor.device}, and the kernel on {self._device}")
        return self._name_of(tensor.dtype, node)

    def _name_of(self, dtype: torch.dtype, node: Node) -> str:
        if dtype not in DTYPE_NAMES:
            raise Unfusable(f"{node} is {dtype}, and kernels take {', '.join(DTYPES)}")
        if dtype in INTEGER_NAMES:
            self._check_integers(f"{node} is {dtype}")
        return DTYPE_NAMES[dtype]

    def _check_integers(self, need: str) -> None:
        if self._seed.target in PRODUCTS:
            raise Unfusable(f"{need}, and a product's epilogue has no integers")
        if _is_for_triton(self._device):
            raise Unfusable(f"{need}, and kernels on a GPU have no integers")


def _is_for_triton(device: torch.device) -> bool:
    """It cannot run the vector functions that compute on integers."""
    return device.type == "cuda" or chosen_name() == "triton"
