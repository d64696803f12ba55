"""The `torch.compile` entry point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from pypto_ops._torch import tree_leaves
from pypto_ops._torch.compiler import list_mode_options, list_options
from pypto_ops.errors import CompileError
from pypto_ops.inductor import eager
from pypto_ops.inductor.corrections import strides, workarounds
from pypto_ops.inductor.corrections.overlaps import Overlaps
from pypto_ops.inductor.derivatives import with_all_derivatives
from pypto_ops.inductor.graph.nodes import copy_of, tensors_of, value_of
from pypto_ops.inductor.report import Explanation
from pypto_ops.inductor.with_inductor import HOOK, compile_with_inductor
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

    suits_inductor = _suits_inductor(module)
    if not suits_inductor and (chip := get_platform_info()).arch != "a5":
        return _eagerly(
            module, "graph", f"this NPU is {chip.soc_version}, not an Ascend 950", report
        )
    if fallback := eager.find_fallback(module):
        return _eagerly(module, fallback.node.name, fallback.reason, report)
    original, overlaps = copy_of(module), Overlaps(module, example_inputs)
    strides.keep_through_writes(module)
    is_training = any(x.grad_fn for node in module.graph.nodes for x in tensors_of(node))
    compile_module = compile_with_inductor if suits_inductor else compile_without_inductor
    try:
        with workarounds.for_autograd(module):
            compiled = compile_module(module, example_inputs, settings, report)
    except RuntimeError as error:
        # Tracing raises this error at once, but eager raises it only if the backward pass runs.
        if "modified by an inplace operation" not in str(error):
            raise
        return _eagerly(original, "graph", "it overwrites what its backward pass needs", report)
    return overlaps.guard(with_all_derivatives(compiled, original, is_training), original)


def _eagerly(module: GraphModule, node: str, reason: str, report: Explanation | None) -> Any:
    if report is not None:
        report.skipped.append((node, f"{reason}, so the graph runs eagerly"))
    return module.forward


def _suits_inductor(module: GraphModule) -> bool:
    values = tree_leaves([value_of(node) for node in module.graph.nodes])
    return not any(isinstance(x, torch.Tensor) and x.device.type == "npu" for x in values)
