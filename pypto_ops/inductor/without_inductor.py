"""Graphs that Inductor does not see: those on npu tensors, and exported programs.

Inductor generates code for an NPU only with triton-ascend. So here our kernels take all that they
can, and every other op stays whole, for torch_npu to run.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from pypto_ops._torch import TracingContext
from pypto_ops._torch.compiler import (
    aot_autograd,
    get_decompositions,
    make_boxed_func,
    min_cut_rematerialization_partition,
)
from pypto_ops.inductor import leftovers, passes
from pypto_ops.inductor.captures import (
    GraphedFunction,
    check_capturable,
    warn_not_captured,
    written_inputs,
)
from pypto_ops.inductor.corrections import copies, extrema
from pypto_ops.inductor.fusion.lowering import COMPOSITES
from pypto_ops.inductor.graph.nodes import Unfusable, graph_modules, tensors_of
from pypto_ops.inductor.patterns import claims, matmuls
from pypto_ops.inductor.report import Explanation
from pypto_ops.inductor.segments import as_plans


def compile_without_inductor(
    module: GraphModule,
    example_inputs: Sequence[Any],
    settings: dict[str, Any],
    report: Explanation | None,
) -> Any:
    _claim(module, report)
    captures = settings.get("triton.cudagraphs", False)  # which "reduce-overhead" sets

    def compile_part(part: GraphModule, inputs: Sequence[Any], is_backward: bool = False) -> Any:
        with leftovers.explained(part, report):
            passes.optimize(part, report)
        return as_plans(part, is_backward)

    def compile_for_replay(part: GraphModule, inputs: Sequence[Any]) -> Any:
        run = compile_part(part, inputs)
        try:
            check_capturable(part)
        except Unfusable as reason:
            warn_not_captured(reason)
            return run
        metadata: Any = TracingContext.get().fw_metadata
        fixed = {*metadata.static_input_indices, *written_inputs(part)}
        return make_boxed_func(GraphedFunction(run, fixed).__call__)

    overwritten = copies.overwritten_inputs(module)

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        # Recomputing a chain in the backward pass saves writing out each of its values.
        copies.forbid_recomputing(joint.graph, overwritten)
        extrema.save_operands(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    return aot_autograd(
        fw_compiler=compile_part,
        bw_compiler=functools.partial(compile_part, is_backward=True),
        inference_compiler=compile_for_replay if captures else compile_part,
        decompositions=_decompositions(module),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def fuse_program(program: ExportedProgram) -> ExportedProgram:
    program = program.run_decompositions({})  # a functional copy, with every op still whole
    for module in graph_modules(program.graph_module):
        _drop_metadata_checks(module)
        claims.claim_attention(module.graph, None)
    _claim(program.graph_module, None)
    _rename_outputs(program)

    decompositions = torch.export.default_decompositions()
    decompositions.update(get_decompositions(COMPOSITES))
    program = program.run_decompositions(decompositions)
    for module in graph_modules(program.graph_module):
        _drop_metadata_checks(module)
        matmuls.decompose(module.graph)
    passes.fuse(program.graph_module, None)
    _rename_outputs(program)
    return program


def _decompositions(root: GraphModule) -> dict[Any, Any]:
    table: dict[Any, Any] = dict(get_decompositions(COMPOSITES))
    nodes = [node for module in graph_modules(root) for node in module.graph.nodes]
    if any(x.device.type == "npu" for node in nodes for x in tensors_of(node)):
        table |= matmuls.DECOMPOSITIONS
        # torch_npu's dropout mask is packed into bits, which only its own op can read.
        del table[torch.ops.aten.native_dropout_backward.default]
    return table


def _claim(root: GraphModule, report: Explanation | None) -> None:
    for module in graph_modules(root):
        claims.claim_other_ops(module.graph, report)
        module.recompile()


def _drop_metadata_checks(module: GraphModule) -> None:
    """Export checks the source of each cast, which would force it to be stored."""
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=check):
        if node.all_input_nodes[0].op != "placeholder":
            module.graph.erase_node(node)


def _rename_outputs(program: ExportedProgram) -> None:
    results: Any = program.graph.output_node().args[0]
    for declared, node in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(node, torch.fx.Node):
            declared.arg.name = node.name
