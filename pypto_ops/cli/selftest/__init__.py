"""Run the library's ops and their gradients on an NPU, and compare the results with sim."""

from __future__ import annotations

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pypto_ops.cli.selftest.compare import problems
from pypto_ops.cli.selftest.isolation import Stopped, isolated
from pypto_ops.cli.selftest.versions import describe_machine
from pypto_ops.errors import LaunchError
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import SELFTEST_CALLS_PER_OP, Sample, few_samples, samples_of
from pypto_ops.runtime import huawei_compiler
from pypto_ops.targets.ascend import device


def configure(parser: argparse.ArgumentParser) -> None:
    ops = public_ops()
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, help="default: all")
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"cover every kernel variant, and not just {SELFTEST_CALLS_PER_OP} calls of each op",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=600,
        help="for one call, with its builds (default: 600)",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        default=Path("pypto-selftest.txt"),
        help="the file that this run is added to (default: pypto-selftest.txt)",
    )


def run(args: argparse.Namespace) -> int:
    device.require_ascend_950()
    if not 0 < args.timeout < 1e6:
        raise LaunchError(f"--timeout must be between 0 and a million seconds, got {args.timeout}")
    try:
        report = args.report.open("a", buffering=1, encoding="utf-8")
    except OSError as error:
        raise LaunchError(f"cannot write the report: {error}") from None
    with report:
        print("==== pypto-ops selftest", *describe_machine(), sep="\n", file=report)
        passed: list[bool] = []
        for op in args.ops:
            samples = samples_of(op) if args.all else few_samples(op, SELFTEST_CALLS_PER_OP)
            print(f"\n==== {op}", file=report)
            passed += _test(samples, args.timeout, report)
        name = device.npu().get_device_name()
        _say(f"\n{sum(passed)} of {len(passed)} calls match sim on {name}", report)
    if not all(passed) and not huawei_compiler.is_chosen():
        print(huawei_compiler.ADVICE)
    print(f"The report, to attach to a bug, is {args.report}")
    return 0 if all(passed) else 1


def _test(samples: list[Sample], timeout: float, report: TextIO) -> Iterator[bool]:
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        outcomes, stop = isolated(functools.partial(problems, samples), log, timeout), None
        for sample in samples:
            try:
                problem = "not run, since an earlier call stopped" if stop else next(outcomes)
            except Stopped as error:
                problem = stop = str(error)
            _say(f"{sample}: {f'FAILED, {problem}' if problem else 'ok'}", report)
            yield not problem
        outcomes.close()
        print("---- commands and output", log.read_text(errors="replace"), sep="\n", file=report)


def _say(text: str, report: TextIO) -> None:
    print(text, flush=True)
    print(text, file=report)
