"""Run the library's ops and their gradients on an NPU, and compare the results with sim."""

from __future__ import annotations

import argparse
import random

import torch

import pypto_ops
from pypto_ops.cli.prebuild.samples import OPS, Operand, Sample, samples_of
from pypto_ops.errors import PyptoError
from pypto_ops.targets.ascend import device

_CALLS_PER_OP = 8
# The two sum in different orders and approximate exp differently, so last places differ.
_LAST_PLACES = {torch.float32: 64, torch.float16: 2, torch.bfloat16: 2}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS), help="default: all")
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"cover every kernel variant, and not just {_CALLS_PER_OP} calls of each op",
    )


def run(args: argparse.Namespace) -> int:
    device.require_ascend_950()
    passed = []
    for op in args.ops:
        samples = samples_of(op)
        for sample in samples if args.all else random.Random(0).sample(samples, _CALLS_PER_OP):
            # Named first, in case the kernel hangs or stops the process.
            print(sample, end=": ", flush=True)
            problem = _problem(sample)
            print(f"FAILED, {problem}" if problem else "ok")
            passed.append(not problem)
    print(f"{sum(passed)} of {len(passed)} calls match sim on {device.npu().get_device_name()}")
    return 0 if all(passed) else 1


def _problem(sample: Sample) -> str | None:
    with pypto_ops.target("sim"):
        expected = sample.run()
    try:
        with pypto_ops.target("ascend"):
            actual = [x.cpu() for x in sample.run(lambda x: x.to("npu"))]
    except PyptoError as error:
        return str(error)
    dtypes = {x.dtype for x in (*sample.args, *expected) if isinstance(x, Operand | torch.Tensor)}
    limit = max(torch.finfo(d).eps * _LAST_PLACES[d] for d in dtypes if d in _LAST_PLACES)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        distance, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
        if not distance <= limit * size:
            return (
                f"result {position} is off by {distance / size:.1e} of its norm, over {limit:.1e}"
            )
    return None
