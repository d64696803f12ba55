"""Runs a function through the backend, and checks its numbers and what ran."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import torch
from support import assert_matches_eager, to_double
from torch.utils._pytree import tree_leaves

from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.report import Explanation

_ATEN_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}


def profiled(function, *args, **kwargs):
    """The result, and how often each op was called."""
    with torch.profiler.profile() as profile:
        result = function(*args, **kwargs)
    return result, Counter({event.key: event.count for event in profile.key_averages()})


def aten_launches(function, *args):
    """How often the call runs each of ATen's kernels, other than for views and allocations."""

    def computes(event):
        space, _, name = event.name.partition("::")
        ops = getattr(torch.ops.aten, name) if space == "aten" else None
        is_free = re.search("empty|unsafe_view|^set_|^resize", name)
        return ops and not is_free and not any(getattr(ops, x).is_view for x in ops.overloads())

    def is_inside_another(event):
        """An allocation may fill its tensor too, in deterministic mode."""
        parent = event.cpu_parent
        return parent and (computes(parent) or "empty" in parent.name or is_inside_another(parent))

    with torch.profiler.profile() as profile:
        function(*args)
    return Counter(x.name for x in profile.events() if computes(x) and not is_inside_another(x))


def assert_no_aten_products(calls):
    assert [op for op in calls if op in _ATEN_PRODUCTS or "scaled_dot_product" in op] == []


def assert_same_results(ours, function, *args):
    results = ours, function(*args), function(*map(to_double, args))
    for triple in zip(*map(tree_leaves, results), strict=True):
        assert_matches_eager(*triple)


def check(function, *args, kernels=1, **options):
    """Compiled, `function` matches eager, and runs `kernels` generated kernels and no product."""
    compiled = torch.compile(function, backend="pypto", fullgraph=True, **options)
    compiled(*args)
    ours, calls = profiled(compiled, *args)
    assert_same_results(ours, function, *args)
    assert calls["pypto::fused"] == kernels, calls
    assert_no_aten_products(calls)


def explain_and_check(function, *args):
    """Compiled, `function` matches eager. Returns the backend's report."""
    report = Explanation()
    backend = functools.partial(compile_graph, report=report)
    ours = torch.compile(function, backend=backend, fullgraph=True)(*args)
    assert_same_results(ours, function, *args)
    torch.compiler.reset()
    return report


def with_gradients(function):
    """Returns the result of `function`, and the gradients of the arguments that it uses."""

    def run(*args):
        args = [x if x is None else x.detach().requires_grad_() for x in args]
        result = function(*args)
        weights = torch.arange(result.numel()).remainder(7).view(result.shape) - 3
        result.backward(weights.to(result))
        return result.detach(), [x.grad for x in args if x is not None and x.grad is not None]

    return run


def run_python(*args, **environment):
    """Returns the output of a new process, which can import the tests' helpers."""
    tests = Path(__file__).parents[1]
    environment["PYTHONPATH"] = os.pathsep.join([str(tests.parent), str(tests)])
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(tmp_path, text, *args, **environment):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(text))
    return run_python(script, *args, **environment)
