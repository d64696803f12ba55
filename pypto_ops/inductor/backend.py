"""The `torch.compile` entry point: Inductor, with our pass in front of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config, list_mode_options, list_options
from torch._inductor.compile_fx import compile_fx

from pypto_ops.errors import CompileError
from pypto_ops.inductor.fusion import FusionPass
from pypto_ops.inductor.report import Explanation

_HOOK = "post_grad_custom_pre_pass"


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's."""
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {key.replace("-", "_"): value for key, value in (options or {}).items()}
    if unknown := settings.keys() - set(list_options()) - {_HOOK}:
        raise CompileError(f"unknown torch.compile options: {', '.join(sorted(unknown))}")
    return compile_with_report(graph, example_inputs, None, settings)


def compile_with_report(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    report: Explanation | None,
    settings: dict[str, Any] | None = None,
) -> Any:
    # Inductor's own attention rewrite gives wrong results when K is permuted straight to
    # [B, H, D, S], so its patterns are off unless the user asks for them.
    patches = {"pattern_matcher": False, **(settings or {})}
    theirs = patches.get(_HOOK, getattr(config, _HOOK)) or []
    patches[_HOOK] = FusionPass(
        list(theirs) if isinstance(theirs, list | tuple) else [theirs], report
    )
    return compile_fx(graph, example_inputs, config_patches=patches)
