"""Gives softmax and the norms to the library's ops before autograd, so their backward comes too."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    argument,
    erase_unused,
    is_contiguous,
    known_equal,
    memory_order,
    specialized,
    value_of,
)
from pypto_ops.inductor.patterns import layouts, written_norms

aten, pypto = torch.ops.aten, torch.ops.pypto
_BACKWARD_OPS = (pypto._norm_backward.default, pypto._norm_plus_one_backward.default)
_POINTWISE = ("add", "sub", "mul", "div")


def claim_softmax(node: Node) -> list[Node]:
    if (dim := argument(node, 1, "dim")) is None:
        raise Unfusable("it names no axis")
    return _replace([node], pypto.softmax.default, [argument(node, 0, "input")], dim)


def claim_layer_norm(node: Node) -> list[Node]:
    _check_one_axis(node)
    tensors = [argument(node, *x) for x in [(0, "input"), (2, "weight"), (3, "bias")]]
    return _replace([node], pypto.layer_norm.default, tensors, argument(node, 4, "eps", 1e-5))


def claim_rms_norm(node: Node) -> list[Node]:
    _check_one_axis(node)
    tensors = [argument(node, *x) for x in [(0, "input"), (2, "weight")]]
    if (eps := argument(node, 3, "eps")) is None:
        eps = torch.finfo(torch.float32).eps  # eager's default, since it computes in fp32
    return _replace([node], pypto.rms_norm.default, tensors, eps)


def claim_written_out_rms_norm(rsqrt: Node) -> list[Node] | None:
    norm = written_norms.find(rsqrt)
    if norm is None or norm.is_centered:
        return None
    _check_written_out(norm)
    op = pypto._rms_norm_plus_one if norm.adds_one else pypto.rms_norm
    return _replace(norm.nodes, op.default, [norm.x, norm.weight], norm.eps)


def claim_written_out_layer_norm(rsqrt: Node) -> list[Node] | None:
    norm = written_norms.find(rsqrt)
    if norm is None or not norm.is_centered:
        return None
    _check_written_out(norm)
    tensors = [norm.x, norm.weight, norm.bias]
    return _replace(norm.nodes, pypto.layer_norm.default, tensors, norm.eps)


def _check_written_out(norm: written_norms.Norm) -> None:
    """In training the op always pays, since its backward pass takes only two launches."""
    calls.check_operands(*norm.nodes)
    calls.check_nothing_changes(norm.nodes)
    last, x = norm.nodes[-1], value_of(norm.x)
    is_one_kernel = not norm.adds_one and x.dim() > 1 and is_contiguous(x)
    has_neighbour = name_of(calls.only_user(last)) in _POINTWISE
    if is_one_kernel and has_neighbour and not value_of(last).requires_grad:
        raise Unfusable("a generated kernel takes it together with the pointwise op after it")


def claim_gradient_sum(node: Node) -> list[Node] | None:
    """After autograd, has a norm's backward op add the gradient that went around the norm."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.args) != 2:
        return None
    item: Any
    extra: Any
    for item, extra in (node.args[::-1], node.args):
        if not _is_gradient_of_norm(item) or item is extra or not _is_like(item, extra, node):
            continue
        call, items = item.args[0], list(item.args[0].users)
        if call < extra:
            if extra in items or any(user < node for x in items for user in x.users):
                continue
            for moved in (call, *items):
                node.prepend(moved)
        call.update_arg(2, extra)
        node.replace_all_uses_with(item)
        erase_unused([node])
        return [node]
    return None


def expose_copies(graph: Graph) -> None:
    """Spells out a backward op's copy of its gradient, so that another kernel can absorb it."""
    for node in [node for node in graph.nodes if node.target in _BACKWARD_OPS]:
        grad: Any = node.args[0]
        if (order := memory_order(value_of(grad))) and list(order) != sorted(order):
            insert = Inserter(node.prev, origin=node)
            copy = insert(aten.clone.default, grad, memory_format=torch.contiguous_format)
            node.update_arg(0, copy)


def _is_gradient_of_norm(item: Any) -> bool:
    if name_of(item) != "getitem" or item.args[1] != 0 or len(item.users) != 1:
        return False
    call = item.args[0]
    is_read_once = sum(x.args[1:] == (0,) for x in call.users) == 1
    return call.target in _BACKWARD_OPS and call.args[2] is None and is_read_once


def _is_like(model: Node, *nodes: Any) -> bool:
    like = value_of(model)
    return all(
        isinstance(x, torch.Tensor)
        and (x.dtype, x.device) == (like.dtype, like.device)
        and known_equal(x.shape, like.shape)
        and is_contiguous(x)
        for x in map(value_of, nodes)
    )


def _check_one_axis(node: Node) -> None:
    shape = value_of(argument(node, 1, "normalized_shape"))
    if isinstance(shape, list | tuple) and len(shape) != 1:
        raise Unfusable("the kernel normalizes over one axis")


def _replace(nodes: list[Node], op: Any, tensors: list[Any], option: Any) -> list[Node]:
    """The result keeps the last node's dtype, whatever autocast does to that node or our op."""
    last = nodes[-1]
    calls.check_operands(last, *(x for x in tensors if x is not None))
    calls.check_result(last)
    calls.check_saved(last, *tensors)
    option = specialized(option)
    dtype = value_of(last).dtype
    insert = Inserter(last)
    x, *vectors = tensors  # the kernels read a weight or a bias of any dtype
    x = x if value_of(x).dtype == dtype else insert.cast(x, torch.float32)

    def call(rows: Node) -> Node:
        return insert(aten.to.dtype, insert(op, rows, *vectors, option), dtype)

    if op is pypto.softmax.default:
        last.replace_all_uses_with(insert.with_layout_of(call(x), last))
    else:
        last.replace_all_uses_with(layouts.call_on_rows(insert, call, last, x))
    erase_unused(nodes)
    return nodes
