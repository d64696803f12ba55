"""An op that accumulates into a zeroed output. In 16 bits, it sums in fp32 scratch."""

import torch
from registry.segment_sum.kernel import SegmentTiling, segment_sum

from pypto_ops.planning.policy import policy_for
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op


def _outputs(x, segments, count):
    return x.new_empty(count, x.size(1))


def _plan(plan, out, x, segments, count):
    sums = out if out.dtype is torch.float32 else plan.empty(out.shape, torch.float32)
    plan.fill(sums, 0)
    block_dim = policy_for(plan.target).vector_blocks(x.numel())
    inputs = plan.contiguous(x, torch.float32), plan.contiguous(segments, torch.int32)
    plan.launch(segment_sum, block_dim, {}, *inputs, sums, SegmentTiling(*x.shape, count))
    if sums is not out:
        plan.copy(out, sums)


define(Op("segment_sum(Tensor x, Tensor segments, int count) -> Tensor", _outputs, _plan))
