"""`torch.compile(backend="pypto")`. Dynamo and Inductor are slow to import, so that is put off."""

from __future__ import annotations

import torch


def fuse(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy of an exported program that runs on tile kernels, for inference.

    It can be saved, and then loaded by any process that has imported `pypto_ops`.
    """
    from pypto_ops.inductor.without_inductor import fuse_program

    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"fuse takes what torch.export.export returns, got {type(program)}")
    return fuse_program(program)
