"""Write out the kernels of a library op or of a script, as IR, C++, Triton or plain PyPTO Pro."""

from __future__ import annotations

import argparse
import contextlib
import runpy
import sys
from collections import Counter
from pathlib import Path

import torch

from pypto_ops import standin
from pypto_ops.errors import CompileError, LaunchError
from pypto_ops.ir.names import identifier
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import library_variants
from pypto_ops.runtime import huawei_kernels
from pypto_ops.runtime.emit import Variant, captured_variants
from pypto_ops.runtime.portable import is_ours, portable_package
from pypto_ops.runtime.selection import target_named

_FORMATS = ("ir", "pypto")
_FILE_TYPES = {"ir": ("ir", "#"), "triton": ("py", "#")}  # the suffix, and what starts a comment


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (OP | library | SCRIPT [ARGS ...])"
    parser.add_argument(
        "--target",
        metavar="T",
        default="ascend",
        help="a target for its source (default: ascend), ir, or pypto for Huawei's toolchain",
    )
    parser.add_argument("--kernel", metavar="NAME", help="keep only the kernel of this name")
    parser.add_argument(
        "--where",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="keep only variants with this tiling key or dtype, such as TransB=1 or a=bf16",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--list", action="store_true", help="name the variants, and write no code")
    output.add_argument(
        "-o", metavar="DIR", dest="directory", type=Path, help="write every variant, not the first"
    )
    parser.add_argument(
        "argv",
        nargs=argparse.PARSER,
        metavar="SOURCE",
        help=f"the ops are {', '.join(public_ops())}",
    )


def run(args: argparse.Namespace) -> int:
    planner = "ascend" if args.target in _FORMATS else args.target
    target_named(planner)
    if args.target == "pypto" and not (args.directory or args.list):
        raise LaunchError("PyPTO Pro is written as a package, so give a directory with -o")
    variants = _chosen(_variants_of(args.argv, planner), args.kernel, args.where)
    if args.list:
        print(*variants, sep="\n")
    elif args.directory:
        files = _package(variants) if args.target == "pypto" else _files(variants, args)
        _save(files, args.directory)
    else:
        print(variants[0].write(args.target), end="")
        if len(variants) > 1:
            print(f"That is {variants[0]}, the first of {len(variants)}.", file=sys.stderr)
    return 0


def _variants_of(argv: list[str], target: str) -> list[Variant]:
    (source, *rest), ops = argv, public_ops()
    if source in (*ops, "library"):
        if rest:
            raise LaunchError(f"options go before {source}, got {' '.join(rest)} after it")
        return library_variants(ops if source == "library" else [source], target)
    if not Path(source).is_file():
        raise LaunchError(f"{source!r} is neither a script, library, nor one of {', '.join(ops)}")
    if not hasattr(torch, "npu"):  # or else torch_npu has provided the real device
        standin.install()
    sys.argv = argv
    sys.path.insert(0, str(Path(source).resolve().parent))
    with captured_variants() as variants, contextlib.redirect_stdout(sys.stderr):
        try:
            runpy.run_path(source, run_name="__main__")
        except SystemExit as request:
            if request.code:
                raise
    left_out = [f"{x} is left out. {huawei_kernels.NOT_OURS}" for x in huawei_kernels.launched]
    if not variants:
        raise LaunchError(min(left_out, default=f"{source} launched no kernel"))
    for line in sorted(left_out):
        print(line, file=sys.stderr)
    return variants


def _chosen(variants: list[Variant], kernel: str | None, conditions: list[str]) -> list[Variant]:
    kept = [v for v in variants if kernel in (None, v.name) and set(conditions) <= set(v.choices)]
    if not kept:
        raise LaunchError(f"none of the {len(variants)} variants matches; --list names them")
    return kept


def _package(variants: list[Variant]) -> dict[str, str]:
    """Leaves out each of a script's own kernels that cannot be copied, and says why."""
    for kernel in dict.fromkeys(x.launcher.kernel for x in variants):
        try:
            if not is_ours(kernel):
                portable_package([x for x in variants if x.launcher.kernel is kernel])
        except CompileError as error:
            print(f"{kernel._options.name} is left out: {error}", file=sys.stderr)
            variants = [x for x in variants if x.launcher.kernel is not kernel]
    if not variants:
        raise LaunchError("none of these kernels can be copied")
    return portable_package(variants)


def _files(variants: list[Variant], args: argparse.Namespace) -> dict[str, str]:
    files, uses = {}, Counter[str]()
    for variant in variants:
        stem = identifier(variant.name)[:64]
        uses[stem] += 1
        suffix, comment = _FILE_TYPES.get(args.target, ("cpp", "//"))
        heading = " ".join([comment, stem, *variant.choices])
        text = variant.write(args.target)
        files[f"{stem}_{uses[stem]}.{suffix}"] = f"{heading}\n{text}"
    return files


def _save(files: dict[str, str], directory: Path) -> None:
    """Writes nothing if that would replace a file with other content."""
    try:
        for name, text in files.items():
            if (directory / name).exists() and (directory / name).read_bytes() != text.encode():
                raise LaunchError(f"{directory / name} exists already; choose another directory")
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_bytes(text.encode())
    except OSError as error:
        raise LaunchError(f"cannot write to {directory}: {error}") from error
    print(f"Wrote {len(files)} file{'s' * (len(files) != 1)} to {directory}")
