"""The `torch.compile` backend, and the two functions that users call on it.

They import the backend when they are called, because Dynamo and Inductor take seconds to import.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pypto_ops.inductor.estimates import noting_calls
from pypto_ops.inductor.report import Explanation


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles and runs `function` once, and reports what the backend did with it.

    A backward pass is included if `function` runs it. Like `torch._dynamo.explain`, this resets
    Dynamo, so other compiled functions are traced again.
    """
    from pypto_ops.inductor.backend import compile_graph

    report = Explanation()
    backend = functools.partial(compile_graph, report=report)
    torch.compiler.reset()
    try:
        with noting_calls(report.calls):
            torch.compile(function, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return report


def fuse(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy of an exported program that runs on tile kernels, for inference.

    It can be saved, and then loaded by any process that has imported `pypto_ops`.
    """
    from pypto_ops.inductor.without_inductor import fuse_program

    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"fuse takes what torch.export.export returns, got {type(program)}")
    return fuse_program(program)
