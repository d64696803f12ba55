"""The ops that the backend claims, on the samples that PyTorch tests them with."""

import functools

import pytest
import torch
from support import to_double
from torch.utils._pytree import tree_map

from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.report import Explanation

pytestmark = pytest.mark.slow

ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
PRODUCTS = ["mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.linear"]
PRODUCTS += ["nn.functional.scaled_dot_product_attention"]
ROWS = ["softmax", "nn.functional.layer_norm", "nn.functional.rms_norm"]
POINTWISE = (
    "add sub mul div neg abs sign reciprocal addcmul addcdiv exp expm1 log log1p sqrt rsqrt "
    "sigmoid tanh erf square maximum minimum clamp clamp_min clamp_max eq ne lt le gt ge isnan "
    "logical_and logical_or logical_not where masked_fill"
)
ACTIVATIONS = "relu gelu silu elu celu softplus mish leaky_relu hardtanh hardswish hardsigmoid"
OTHERS = [*ROWS, *POINTWISE.split(), *(f"nn.functional.{x}" for x in ACTIVATIONS.split())]


@functools.cache
def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return next(info for info in op_db if info.name == name)


def call_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def function_of(info):
    """SDPA's OpInfo wraps it in a function that sets the seed, which Dynamo cannot trace."""
    is_sdpa = info.name.endswith("attention")
    return torch.nn.functional.scaled_dot_product_attention if is_sdpa else info.op


def check_samples(name, dtype):
    info, report = op_info(name), Explanation()
    function = function_of(info)
    calls = [call_of(x) for x in info.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]

    def run_all(calls):
        return [function(*args, **kwargs) for args, kwargs in calls]

    backend = functools.partial(compile_graph, report=report)
    ours = torch.compile(run_all, backend=backend, fullgraph=True)(calls)
    eager, exact = run_all(calls), run_all(tree_map(to_double, calls))
    assert report.kernels or report.ops
    for x, y in zip(ours, eager, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert all(
            a == b
            for a, b, n in zip(x.stride(), y.stride(), x.shape, strict=True)
            if n > 1 and x.numel()
        )
    # One sample may have only one element, so the errors of all are pooled.
    ours, eager, exact = (
        torch.cat([x.double().flatten() for x in xs]) for xs in (ours, eager, exact)
    )
    finite = eager.isfinite()
    torch.testing.assert_close(ours[~finite], eager[~finite], equal_nan=True)
    error, eager_error = ((x - exact)[finite].norm() for x in (ours, eager))
    assert error <= max(2 * eager_error, torch.finfo(dtype).eps * exact[finite].norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_samples_op_by_op(name, dtype, op_by_op):
    check_samples(name, dtype)


@pytest.mark.parametrize("name", PRODUCTS)
def test_samples_beside_inductor(name):
    check_samples(name, torch.float32)


@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_what_eager_refuses_is_refused(name, op_by_op):
    info = op_info(name)
    function = function_of(info)
    if info.error_inputs_func is None:
        pytest.skip("PyTorch has no bad samples for it")
    for bad in info.error_inputs("cpu"):
        args, kwargs = call_of(bad.sample_input)
        try:
            function(*args, **kwargs)  # eager accepts a few of these
        except ERRORS:
            torch.compiler.reset()
            with pytest.raises(ERRORS):
                torch.compile(lambda *a, **k: function(*a, **k), backend="pypto")(*args, **kwargs)
