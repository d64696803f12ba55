"""Checks a claim of a library op against eager, with gradients."""

import functools

import pytest
import torch
from inductor.harness import assert_same_results

from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.patterns import claims
from pypto_ops.inductor.report import Explanation


def claims_alone(module, inputs, report):
    """A backend that only claims, which is quick, and lets no later pass hide a fault."""
    claims.claim_attention(module.graph, report)
    claims.claim_other_ops(module.graph, report)
    module.recompile()
    return module


def compiled_and_report(function, backend=claims_alone, **options):
    torch.compiler.reset()
    report = Explanation()
    backend = functools.partial(backend, report=report)
    return torch.compile(function, backend=backend, fullgraph=True, **options), report


def trained(function):
    """Returns the first result of `function`, and the gradients of its float arguments."""

    def run(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        result = function(*args)
        result = result[0] if isinstance(result, tuple) else result
        weights = torch.arange(result.numel()).remainder(7).view(result.shape) - 3
        result.backward(weights.to(result))
        return result.detach(), [x.grad for x in args if x.grad is not None]

    return run


def check_training(function, *args, backend=claims_alone):
    """Returns the backend's report."""
    compiled, report = compiled_and_report(function, backend)
    ours = trained(compiled)(*args)
    assert_same_results(ours, trained(function), *args)
    assert ours[0].stride() == trained(function)(*args)[0].stride()
    return report


def check_dynamic(function, first, second):
    """One graph, from the whole backend, serves both sets of arguments. Returns its report."""
    compiled, report = compiled_and_report(function, compile_graph, dynamic=True)
    trained(compiled)(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = trained(compiled)(*second)
    assert_same_results(ours, trained(function), *second)
    return report


def with_slow(cases, *slow):
    """The cases, of which those that build kernels of their own are marked slow."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in cases]


def ops_of(report):
    return [op for op, _ in report.ops]


def reasons_of(report):
    return " ".join(reason for _, reason in report.skipped)
