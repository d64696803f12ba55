"""What the forward attention kernel compiles to, where its speed depends on that."""

import pytest
import torch

from pypto_ops.ir.fusion import fuse_vector_ops
from pypto_ops.ir.nodes import Op, walk
from pypto_ops.runtime.emit import rehearsal


def forward_variant(target, mask=None):
    q = torch.empty(1, 2, 1024, 64, dtype=torch.bfloat16)
    with rehearsal(target) as variants:
        torch.ops.pypto.attention(q, q, q, mask, True)
    (variant,) = variants
    return variant


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32])
def test_a_blocks_softmax_is_one_vector_function_on_the_950(mask_dtype):
    mask = mask_dtype and torch.ones(1024, 1024, dtype=mask_dtype)
    _, vector = fuse_vector_ops(forward_variant("sim", mask).translate()).programs
    ops = [x for x in walk(vector.body) if isinstance(x, Op)]
    assert not {"row_max", "row_sum", "exp", "select"} & {x.definition.name for x in ops}
    # One is for blocks on the diagonal, and one for the others.
    assert sum(getattr(x, "fused_ops", 0) > 10 for x in ops) == 2


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32])
def test_each_row_reduction_joins_a_loop_on_the_cpu(mask_dtype):
    mask = mask_dtype and torch.ones(1024, 1024, dtype=mask_dtype)
    source = forward_variant("cpu", mask).write("cpu")
    # The maximum has one loop for blocks on the diagonal, and one for the others.
    assert source.count("RowReduction<op::maximum") == 2
    assert source.count("RowReduction<op::add") == 1
