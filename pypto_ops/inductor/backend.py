"""The `torch.compile` entry point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from pypto_ops._torch.compiler import list_mode_options, list_options
from pypto_ops.errors import CompileError
from pypto_ops.inductor import eager
from pypto_ops.inductor.corrections import strides, workarounds
from pypto_ops.inductor.corrections.overlaps import Overlaps
from pypto_ops.inductor.derivatives import with_all_derivatives
from pypto_ops.inductor.freezing import find_weights, with_frozen_weights
from pypto_ops.inductor.graph.nodes import copy_of, graph_modules, is_training
from pypto_ops.inductor.patterns import claims
from pypto_ops.inductor.report import Explanation
from pypto_ops.inductor.routes import HOOK, is_on_npu, suits_inductor
from pypto_ops.inductor.without_inductor import compile_without_inductor
from pypto_ops.runtime.platform import get_platform_info


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    *,
    report: Explanation | None = None,
) -> Any:
    """Compiles one of Dynamo's graphs. `mode` and `options` are those that Inductor takes."""
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {key.replace("-", "_"): value for key, value in (options or {}).items()}
    if unknown := settings.keys() - set(list_options()) - {HOOK}:
        raise CompileError(f"unknown torch.compile options: {', '.join(sorted(unknown))}")

    if is_on_npu(module) and (chip := get_platform_info()).arch != "a5":
        return _eagerly(
            module, "graph", f"this NPU is {chip.soc_version}, not an Ascend 950", report
        )
    if fallback := eager.find_fallback(module):
        return _eagerly(module, fallback.node.name, fallback.reason, report)
    original, overlaps = copy_of(module), Overlaps(module, example_inputs)
    strides.keep_through_writes(module)
    has_backward = is_training(module)
    for part in graph_modules(module):
        claims.claim_attention(part.graph, report)
        part.recompile()
    # Inductor's own freezing would hand the products to oneDNN.
    weights = find_weights(module, example_inputs) if settings.pop("freezing", False) else []
    compile_module = compile_without_inductor
    if suits_inductor(module, settings):
        # It is imported late, since a graph that runs as one plan can do without its memory.
        from pypto_ops.inductor.with_inductor import compile_with_inductor

        compile_module = compile_with_inductor
    try:
        with workarounds.for_autograd(module):
            compiled = compile_module(module, example_inputs, settings, report)
    except RuntimeError as error:
        # Tracing raises this error at once, but eager raises it only if the backward pass runs.
        if "modified by an inplace operation" not in str(error):
            raise
        return _eagerly(original, "graph", "it overwrites what its backward pass needs", report)
    compiled = with_frozen_weights(compiled, weights) if weights else compiled
    return overlaps.guard(with_all_derivatives(compiled, original, has_backward), original)


def _eagerly(module: GraphModule, node: str, reason: str, report: Explanation | None) -> Any:
    if report is not None:
        report.skipped.append((node, f"{reason}, so the graph runs eagerly"))
    return module.forward
