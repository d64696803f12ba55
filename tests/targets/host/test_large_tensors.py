"""Offsets past 32 bits."""

import pytest
import torch

import pypto_ops

ops = torch.ops.pypto


@pytest.mark.slow
def test_a_result_of_more_than_two_billion_elements():
    row = torch.arange(2**16).remainder(97).bfloat16()
    with pypto_ops.target("cpu"):
        out = ops.add(row, row.expand(2**15 + 1, -1))
    assert out.numel() > 2**31
    assert all(torch.equal(part, (2 * row).expand_as(part)) for part in out.split(1024))
