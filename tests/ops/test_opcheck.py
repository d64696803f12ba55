"""Every registered op passes `torch.library.opcheck`, the private ones too."""

import pytest
import torch
from support import randn
from torch.utils._pytree import tree_map

import pypto_ops  # noqa: F401 - registers the ops

ops = torch.ops.pypto
# These have tests of their own, beside those of their values.
CHECKED_ELSEWHERE = {
    *("add", "matmul", "linear", "quant_matmul", "softmax", "swiglu", "rope", "_sum_rows"),
    *("layer_norm", "rms_norm", "add_rms_norm", "fused"),
    *("attention", "_attention_forward", "_attention_backward"),
}


def rows():
    return randn(30, 4).t()


CALLS = {
    "_activation_backward": lambda: [(rows(), randn(4, 30), "gelu")],
    "_rope_backward": lambda: [(rows(), randn(30), randn(4, 30))],
    "_softmax_backward": lambda: [(rows(), randn(4, 30), dim) for dim in (0, -1)],
    "_swiglu_backward": lambda: [(rows(), randn(4, 30), randn(30))],
    "_norm_backward": lambda: [
        (rows(), randn(4, 30), None, randn(30), 1e-5, True, True),
        (rows(), randn(4, 30), rows(), None, 1e-5, False, False),
    ],
}


def test_no_op_is_left_out():
    names = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    assert {name for space, name in names if space == "pypto"} == CHECKED_ELSEWHERE | CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    op = getattr(ops, name).default
    for args in CALLS[name]():
        torch.library.opcheck(op, args)
        fake = op(*(x.to("meta") if torch.is_tensor(x) else x for x in args))
        assert tree_map(torch.Tensor.stride, fake) == tree_map(torch.Tensor.stride, op(*args))
