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

aten, pypto = torch.ops.aten, torch.ops.pypto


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


def find_written_out_rms_norm(rsqrt: Node) -> tuple[list[Node], list[Any], Any] | None:
    """x * rsqrt(mean(x ** 2) + eps), with casts and a weight: its nodes, x and weight, and eps."""
    add: Any = argument(rsqrt, 0, "input")
    if name_of(add) != "add" or len(add.args) != 2 or add.kwargs:
        return None
    mean, eps = add.args
    if name_of(mean) != "mean" or not isinstance(value_of(eps), float | torch.SymFloat):
        return None
    square, product = argument(mean, 0, "input"), calls.only_user(rsqrt)
    if not (
        _is_square(square)
        and calls.is_last_axis(argument(mean, 1, "dim"), square)
        and argument(mean, 2, "keepdim") is True
        and all(calls.only_user(node) for node in (square, mean, add))
        and product is not None
    ):
        return None
    x = square.args[0]
    sources = [x, x.args[0]] if calls.is_cast(x) and _widens(x) else [x]
    if _factor_beside(product, rsqrt) not in sources:
        return None

    nodes, weight = [square, mean, add, rsqrt, product], None
    narrow = value_of(sources[-1]).dtype
    cast = calls.only_user(product)
    if cast and calls.is_cast(cast) and value_of(cast).dtype == narrow:
        nodes.append(cast)
    scaled = calls.only_user(nodes[-1])
    factor = _factor_beside(scaled, nodes[-1])
    if scaled and calls.is_plain(factor) and value_of(factor).dtype == value_of(nodes[-1]).dtype:
        if known_equal(value_of(factor).shape, value_of(x).shape[-1:]):
            nodes, weight = [*nodes, scaled], factor
    source = sources[-1] if value_of(nodes[-1]).dtype == narrow else x
    return nodes + [x] * (source is not x), [source, weight], eps


def claim_written_out_rms_norm(rsqrt: Node) -> list[Node] | None:
    if (found := find_written_out_rms_norm(rsqrt)) is None:
        return None
    nodes, tensors, eps = found
    calls.check_nothing_changes(nodes)
    return _replace(sorted(nodes), pypto.rms_norm.default, tensors, eps)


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
            if any(user < node for x in items for user in x.users):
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
    for node in graph.find_nodes(op="call_function", target=pypto._norm_backward.default):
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
    return call.target is pypto._norm_backward.default and call.args[2] is None and is_read_once


def _is_like(model: Node, *nodes: Any) -> bool:
    like = value_of(model)
    return all(
        isinstance(x, torch.Tensor)
        and (x.dtype, x.device) == (like.dtype, like.device)
        and known_equal(x.shape, like.shape)
        and is_contiguous(x)
        for x in map(value_of, nodes)
    )


def _is_square(node: Any) -> bool:
    name = name_of(node)
    if not name or not node.args or value_of(node) is value_of(node.args[0]):
        return False
    x, *rest = node.args
    return (name, rest) in [("pow", [2]), ("square", []), ("mul", [x])]


def _widens(cast: Any) -> bool:
    return value_of(cast).dtype in (torch.float32, value_of(cast.args[0]).dtype)


def _factor_beside(product: Any, known: Node) -> Any:
    if name_of(product) != "mul" or len(product.args) != 2:
        return None
    in_place = value_of(product) is value_of(product.args[0])
    return None if in_place else next((x for x in product.args if x is not known), None)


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
    dtypes = {dtype, *(value_of(x).dtype for x in tensors if x is not None)}
    common = dtype if len(dtypes) == 1 else torch.float32
    insert = Inserter(last)
    operands = [None if x is None else insert.cast(x, common) for x in tensors]
    result = insert(aten.to.dtype, insert(op, *operands, option), dtype)
    last.replace_all_uses_with(insert.with_layout_of(result, last))
    erase_unused(nodes)
    return nodes
