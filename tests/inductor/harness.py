"""Runs a function through the backend, and checks its numbers and what ran."""

import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import torch
from support import assert_matches_eager, to_double
from torch.utils._pytree import tree_leaves

ATEN_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}


def profiled(function, *args, **kwargs):
    """The result, and how often each op was called."""
    with torch.profiler.profile() as profile:
        result = function(*args, **kwargs)
    return result, Counter({event.key: event.count for event in profile.key_averages()})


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
    assert not ATEN_PRODUCTS & calls.keys(), calls
    return calls


def run_script(tmp_path, text, *args, **environment):
    """Runs `text` in a new process, which can import the tests' helpers. Returns its output."""
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(text))
    tests = Path(__file__).parents[1]
    environment["PYTHONPATH"] = os.pathsep.join([str(tests.parent), str(tests)])
    done = subprocess.run(
        [sys.executable, script, *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
