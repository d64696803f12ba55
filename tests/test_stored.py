"""A program that release 0.1.0 exported, with kernel specs of version 1. It must run for good."""

from pathlib import Path

import torch

import pypto_ops  # noqa: F401 - registers the ops

STORED = Path(__file__).parent / "stored"


def test_version_1():
    program = torch.export.load(STORED / "spec-v1.pt2")
    values = torch.load(STORED / "spec-v1-values.pt")
    for ours, saved in zip(program.module()(*values["args"]), values["expected"], strict=True):
        rtol = 1e-2 if saved.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(ours, saved, atol=1e-5, rtol=rtol)
