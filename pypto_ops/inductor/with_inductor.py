"""Compiles a graph with Inductor, and our pass in front of its own."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import Graph, GraphModule, map_arg

from pypto_ops._torch import tree_leaves
from pypto_ops._torch.compiler import inductor_config
from pypto_ops._torch.inductor import CustomGraphPass, compile_fx
from pypto_ops.inductor import direct_calls
from pypto_ops.inductor.corrections import copies, extrema, indexing, workarounds
from pypto_ops.inductor.corrections.decompositions import decompositions
from pypto_ops.inductor.fusion.fuse import fuse_products
from pypto_ops.inductor.graph.nodes import graph_modules, value_of
from pypto_ops.inductor.patterns import claims
from pypto_ops.inductor.report import Explanation
from pypto_ops.inductor.routes import HOOK
from pypto_ops.registry.calls import make_plan
from pypto_ops.registry.op import OPS
from pypto_ops.runtime.selection import target_for
from pypto_ops.targets.cache import cache_key
from pypto_ops.targets.host.toolchain import available_instruction_sets

_PACKAGE = Path(__file__).parents[1]


def compile_with_inductor(
    module: GraphModule,
    example_inputs: Sequence[Any],
    settings: dict[str, Any],
    report: Explanation | None,
) -> Any:
    if report is not None:
        reason = "Inductor fuses norms and softmax with the pointwise ops around them"
        norms = (node for part in graph_modules(module) for node in claims.find_norms(part.graph))
        report.skipped += [(node.name, reason) for node in norms]
    patches = {**workarounds.inductor_settings(module), **_known_vector_support(), **settings}
    # Inductor's C++ wrapper crashes on an op that returns a list of one tensor, as `fused` does.
    patches["cpp_wrapper"] = False
    ours: dict[str, Callable[[Graph], None]] = {
        "joint_custom_pre_pass": functools.partial(
            copies.insert_barriers, overwritten=copies.overwritten_inputs(module)
        ),
        "joint_custom_post_pass": _prepare_to_partition,
        HOOK: functools.partial(_fuse, report=report),
    }
    for hook, run in ours.items():
        theirs = patches.get(hook, getattr(inductor_config, hook)) or []
        before = list(theirs) if isinstance(theirs, list | tuple) else [theirs]
        patches[hook] = _Pass(before, run, is_cached=report is None)
    with inductor_config.patch(patches):
        table = decompositions()
    return compile_fx(module, example_inputs, config_patches=patches, decompositions=table)


def _prepare_to_partition(joint: Graph) -> None:
    copies.remove_barriers(joint)
    extrema.save_operands(joint)


def _known_vector_support() -> dict[str, Any]:
    """Settings that skip Inductor's trial builds, which take seconds for each instruction set.

    The builds test whether torch and the C++ compiler support the CPU's SIMD instructions. Torch
    reports its own support, and our engine already needs a compiler that has it.
    """
    best = "AVX512" if "avx512" in available_instruction_sets() else "AVX2"
    is_known = torch.backends.cpu.get_cpu_capability() == best
    return {"cpp.vec_isa_ok": True} if is_known and inductor_config.cpp.vec_isa_ok is None else {}


class _Pass(CustomGraphPass):
    """One of our Inductor passes. `before` holds the user's own passes for the same hook."""

    def __init__(self, before: list[Any], run: Callable[[Graph], None], is_cached: bool):
        self._passes = [*before, run]
        self._is_cached = is_cached

    def __call__(self, graph: Graph) -> None:
        for run in self._passes:
            run(graph)

    def uuid(self) -> str | None:
        """Inductor's cache key for this pass. None turns its cache off."""
        others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._passes[:-1]]
        if not self._is_cached or None in others:
            return None
        return cache_key(_hash_of_sources(_PACKAGE), others)


direct_calls.register(lambda: isinstance(getattr(inductor_config, HOOK), _Pass))


def _fuse(graph: Graph, report: Explanation | None) -> None:
    claims.claim_after_autograd(graph, report)
    fuse_products(graph, report)
    indexing.make_safe(graph)
    workarounds.fall_back_to_aten(graph)
    workarounds.keep_strides(graph)
    _start_building(graph)


def _start_building(graph: Graph) -> None:
    """Our kernels compile while Inductor does, if their sizes are known."""
    ops = {op.overload: op for op in OPS.values() if op.plan}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    for node in graph.nodes:
        if node.target in ops and not node.kwargs:
            args: Any = map_arg(node.args, value_of)
            if all(map(_is_fixed_on_cpu, tree_leaves(args))):
                plan = make_plan(ops[node.target], args, target_for("cpu"))
                for launcher, values in plan.launches:
                    launcher.start_building(pool, plan.target, values)
    pool.shutdown(wait=False)


def _is_fixed_on_cpu(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and all(type(size) is int for size in (*value.shape, *value.stride()))
    return not isinstance(value, SymInt | SymFloat)


@functools.cache
def _hash_of_sources(package: Path) -> str:
    """Inductor's own cache key leaves out our fake implementations and backward formulas."""
    # In a checkout `kernels` is a symbolic link, which `Path.rglob` would not follow.
    files = sorted(glob.glob("**/*.py", root_dir=package, recursive=True))
    return cache_key(files, [(package / file).read_bytes() for file in files])
