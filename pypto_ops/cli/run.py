"""Run an Ascend script or module on a stand-in npu device, and count launches and findings."""

from __future__ import annotations

import argparse
import contextlib
import os
import runpy
import sys
from pathlib import Path

from pypto_ops import standin
from pypto_ops.errors import LaunchError
from pypto_ops.runtime.profiler import profile
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally

_INTERRUPTED = 130


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--target",
        metavar="T",
        default=os.environ.get("PYPTO_TARGET") or "sim",
        help="where kernels run (default: PYPTO_TARGET, or sim); ascend uses the real device",
    )
    parser.add_argument(
        "--findings", choices=["raise", "warn", "off"], help="what a sanitizer finding does"
    )
    parser.add_argument(
        "--profile",
        metavar="FILE",
        type=lambda text: Path(text).absolute(),
        help="print estimated times, and write a picture (FILE.svg) or else a Perfetto trace",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "argv", nargs=argparse.PARSER, metavar="SCRIPT", help="the program and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    if not args.is_module and not os.path.exists(args.argv[0]):
        raise LaunchError(f"there is no script {args.argv[0]!r}")
    if args.profile and (args.target != "sim" or not args.profile.parent.is_dir()):
        raise LaunchError("--profile needs the sim target, and a FILE in a folder that exists")
    target_named(args.target)
    os.environ["PYPTO_TARGET"] = args.target
    if args.findings:
        os.environ["PYPTO_FINDINGS"] = args.findings
    if args.target != "ascend":
        standin.install()

    with profile() if args.profile else contextlib.nullcontext() as times:
        status = _execute(args.argv, args.is_module)
    sys.stdout.flush()
    if times is not None:
        print(times, file=sys.stderr)
        export = times.export_svg if args.profile.suffix == ".svg" else times.export_chrome_trace
        export(args.profile)
    launches = f"{tally.launches} launch{'' if tally.launches == 1 else 'es'}"
    findings = f"{tally.findings} finding{'' if tally.findings == 1 else 's'}"
    print(f"pypto-ops: {launches}, {findings}, exit status {status}", file=sys.stderr)
    return status


def _execute(argv: list[str], is_module: bool) -> int:
    """Runs the program as `python` would, and returns the status that `python` would exit with."""
    sys.argv = list(argv)
    try:
        if is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(argv[0]).resolve().parent))
            runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return int(request.code or 0)
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _print_traceback(error)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _print_traceback(error: BaseException) -> None:
    """Starts at the program's own first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
