"""Finds what a graph has that the library has a whole op for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from pypto_ops._torch import tree_leaves
from pypto_ops.inductor.graph import fake_values
from pypto_ops.inductor.graph.calls import is_forward_mode, name_of
from pypto_ops.inductor.graph.nodes import Unfusable, argument
from pypto_ops.inductor.patterns import (
    attention,
    experts,
    losses,
    multi_head,
    norms,
    rotary,
    routing,
    written_norms,
)
from pypto_ops.inductor.report import Explanation

# The name of a library op, and a function that replaces a node by it. The function returns the
# nodes that it replaced, or None if the node is not part of that op's pattern.
Claim = tuple[str, Callable[[Node], list[Node] | None]]

_ATTENTION: dict[str, Claim] = {
    "scaled_dot_product_attention": ("attention", attention.claim_sdpa),
    "multi_head_attention_forward": ("attention", multi_head.claim),
    "softmax": ("attention", attention.claim_written_out),
}
_NORMS: dict[str, Claim] = {
    "softmax": ("softmax", norms.claim_softmax),
    "layer_norm": ("layer_norm", norms.claim_layer_norm),
    "rms_norm": ("rms_norm", norms.claim_rms_norm),
    "rsqrt": ("rms_norm", norms.claim_written_out_rms_norm),
}
_OTHERS: dict[str, Claim] = {
    "rsqrt": ("layer_norm", norms.claim_written_out_layer_norm),
    "cross_entropy": ("cross_entropy", losses.claim_cross_entropy),
    "nll_loss": ("cross_entropy", losses.claim_nll_loss),
    "_grouped_mm": ("grouped_mm", experts.claim_grouped_mm),
    "histc": ("moe_permute and moe_unpermute", routing.claim),
    "cat": ("rope", rotary.claim_halves),
    "stack": ("rope", rotary.claim_interleaved),
}
_AFTER_AUTOGRAD: dict[str, Claim] = {
    "_scaled_dot_product_flash_attention_for_cpu": ("attention", attention.claim_flash),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "attention's backward",
        attention.claim_flash,
    ),
    "add": ("norm's backward", norms.claim_gradient_sum),
}


def claim_attention(graph: Graph, report: Explanation | None) -> None:
    """Runs before autograd, so that the op brings its own backward pass."""
    fake_values.correct(graph)
    _claim(graph, _ATTENTION, report, _other_derivative(graph))


def claim_other_ops(graph: Graph, report: Explanation | None) -> None:
    """Takes every pattern but attention. Runs before autograd, and after `claim_attention`."""
    for claims in (_NORMS, _OTHERS):
        _claim(graph, claims, report, _other_derivative(graph))


def claim_after_autograd(graph: Graph, report: Explanation | None) -> None:
    """Runs after autograd, which exposes the attention inside modules and tensor subclasses.

    It also gives the norms' backward ops the sums and copies around them.
    """
    _claim(graph, _AFTER_AUTOGRAD, report)
    norms.expose_copies(graph)


def find_norms(graph: Graph) -> list[Node]:
    """The nodes that `claim_other_ops` would try."""
    return [
        node
        for node in graph.nodes
        if (name := name_of(node)) in _NORMS and (name != "rsqrt" or written_norms.find(node))
    ]


def _other_derivative(graph: Graph) -> str | None:
    """The library's ops have first derivatives, in reverse mode, and by their own operands only."""
    for node in graph.nodes:
        if is_forward_mode(node):
            return "the graph takes a derivative in forward mode"
        if node.target is not torch.autograd.grad:
            continue
        if argument(node, 4, "create_graph"):
            return "the graph takes a derivative with create_graph"
        if any(x.op != "placeholder" for x in tree_leaves(argument(node, 1, "inputs"))):
            return "the graph takes a derivative by a tensor that it computes"
    return None


def _claim(
    graph: Graph, claims: dict[str, Claim], report: Explanation | None, obstacle: str | None = None
) -> None:
    for node in [node for node in graph.nodes if name_of(node) in claims]:
        op, claim = claims[name_of(node)]
        try:
            if obstacle:
                raise Unfusable(obstacle)
            replaced = claim(node)
        except Unfusable as reason:
            if report is not None:
                report.skipped.append((node.name, f"pypto's {op} does not apply: {reason}"))
            continue
        if replaced and report is not None:
            report.ops.append((op, [node.name for node in replaced]))
