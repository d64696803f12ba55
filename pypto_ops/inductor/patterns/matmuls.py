"""Decomposes `matmul` and `matmul_backward`, which torch_npu keeps whole, into `mm` and `bmm`.

This happens while AOTAutograd traces, so it also reaches those inside `linear`, `einsum` and the
like. A product is contiguous, as torch_npu's is. A gradient is transposed if its operand is.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from pypto_ops._torch import enable_python_dispatcher
from pypto_ops.generate.spec import FLOAT_NAMES
from pypto_ops.inductor.graph.nodes import is_one, known_equal, value_of

aten = torch.ops.aten


def decompose(graph: Graph) -> None:
    """Edits an exported graph. Export skips the decomposition of an op that has a device kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        operands = [value_of(x) for x in node.args]
        if not _suits_kernels(*operands):
            continue
        with operands[0].fake_mode, enable_python_dispatcher():
            steps = make_fx(_matmul)(*operands).graph
        for step in steps.nodes:
            step.meta = node.meta | {"val": value_of(step)}
        inputs = dict(zip(steps.find_nodes(op="placeholder"), node.args, strict=True))
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.graph_copy(steps, inputs))
        graph.erase_node(node)


def _matmul(a: Tensor, b: Tensor) -> Any:
    if not _suits_kernels(a, b):
        return NotImplemented
    left, right = _as_matrices(a, b)
    product = _product(left, right)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.dim() > 1 else ()
    return _reshaped(product, (*product.shape[:-2], *rows, *columns))


def _matmul_backward(grad: Tensor, a: Tensor, b: Tensor, wanted: list[bool]) -> Any:
    """A gradient that is not wanted has no user, and so is dropped from the graph."""
    if not _suits_kernels(grad, a, b):
        return NotImplemented
    left, right = _as_matrices(a, b)
    grad = grad.unsqueeze(-1) if b.dim() == 1 else grad
    grad = grad.unsqueeze(-2) if a.dim() == 1 else grad
    a_grad = _summed_product(grad, right.mT, left)
    b_grad = _summed_product(left.mT, grad, right)
    return _reshaped(a_grad, a.shape), _reshaped(b_grad, b.shape)


def _suits_kernels(first: Tensor, *others: Tensor) -> bool:
    return first.dtype in FLOAT_NAMES and all(x.dtype == first.dtype for x in others)


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(-1) if b.dim() == 1 else b


def _product(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 2:
        return _reshaped(torch.mm(_as_rows(a), b), (*a.shape[:-1], b.size(1)))
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (
        x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b)
    )
    return _reshaped(torch.bmm(left, right), (*batch, a.size(-2), b.size(-1)))


def _summed_product(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`a @ b`, summed over the batch axes that `like` lacks."""
    if is_one(like.stride(-2)) and not (is_one(like.stride(-1)) or is_one(like.size(-1))):
        # Autograd would copy a gradient whose layout is not that of its parameter.
        return _summed_product(b.mT, a.mT, like.mT).mT
    if is_one(math.prod(like.shape[:-2])) and known_equal(a.shape[:-2], b.shape[:-2]):
        return torch.mm(_as_rows(a.mT).mT, _as_rows(b))  # the batch joins the inner axis
    return _product(a, b).sum_to_size(like.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _reshaped(x: Tensor, shape: Any) -> Tensor:
    """Reshapes a product's result without making it a view in autograd's eyes."""
    return x if known_equal(x.shape, shape) else aten._unsafe_view(x, shape)


DECOMPOSITIONS = {aten.matmul.default: _matmul, aten.matmul_backward.default: _matmul_backward}
