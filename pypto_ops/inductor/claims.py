"""Finds what a graph has that the library has a whole op for."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph, Node

from pypto_ops.inductor import attention, norms
from pypto_ops.inductor.calls import name_of
from pypto_ops.inductor.nodes import Unfusable
from pypto_ops.inductor.report import Explanation

# The library's op, and a function that puts it in a node's place. That returns the nodes that it
# replaced, or None if the node is not part of such an op after all.
Claim = tuple[str, Callable[[Node], list[Node] | None]]

_ATTENTION: dict[str, Claim] = {
    "scaled_dot_product_attention": ("attention", attention.claim_sdpa),
    "softmax": ("attention", attention.claim_written_out),
}
_NORMS: dict[str, Claim] = {
    "softmax": ("softmax", norms.claim_softmax),
    "layer_norm": ("layer_norm", norms.claim_layer_norm),
    "rms_norm": ("rms_norm", norms.claim_rms_norm),
    "rsqrt": ("rms_norm", norms.claim_written_out_rms_norm),
}
_FLASH: dict[str, Claim] = {
    "_scaled_dot_product_flash_attention_for_cpu": ("attention", attention.claim_flash),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "attention's backward",
        attention.claim_flash,
    ),
}


def claim_before_autograd(graph: Graph, beside_inductor: bool, report: Explanation | None) -> None:
    _claim(graph, _ATTENTION, report)
    if not beside_inductor:
        _claim(graph, _NORMS, report)
    elif report is not None:
        report.skipped += [
            (node.name, "Inductor fuses norms and softmax with the pointwise ops around them")
            for node in graph.nodes
            if (name := name_of(node)) in _NORMS
            and (name != "rsqrt" or norms.find_written_out_rms_norm(node))
        ]


def claim_after_autograd(graph: Graph, report: Explanation | None) -> None:
    _claim(graph, _FLASH, report)


def _claim(graph: Graph, claims: dict[str, Claim], report: Explanation | None) -> None:
    for node in [node for node in graph.nodes if name_of(node) in claims]:
        op, claim = claims[name_of(node)]
        try:
            replaced = claim(node)
        except Unfusable as reason:
            if report is not None:
                report.skipped.append((node.name, f"pypto's {op} does not apply: {reason}"))
            continue
        if replaced and report is not None:
            report.ops.append((op, [node.name for node in replaced]))
