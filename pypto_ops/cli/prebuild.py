"""Build the library's Ascend kernels into the cache, so that running them needs no compiler."""

from __future__ import annotations

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from pypto_ops.errors import LaunchError
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import library_variants
from pypto_ops.runtime import huawei_compiler
from pypto_ops.runtime.emit import Variant
from pypto_ops.targets.ascend.toolchain import Toolchain, build_kernel
from pypto_ops.targets.cache import cache_directory


def configure(parser: argparse.ArgumentParser) -> None:
    ops = public_ops()
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops, help="default: all")
    parser.add_argument(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="how many compilers run at once (default: one per CPU)",
    )


def run(args: argparse.Namespace) -> int:
    if args.jobs < 1:
        raise LaunchError(f"--jobs must be at least 1, got {args.jobs}")
    if huawei_compiler.is_chosen():
        raise LaunchError(
            f"there is nothing to prebuild under {huawei_compiler.VARIABLE}=huawei, because "
            "Huawei's pypto_pro builds its kernels anew in each process"
        )
    Toolchain.find()
    variants = library_variants(args.ops)
    with ThreadPoolExecutor(args.jobs) as pool:
        # An error, or Ctrl-C, cancels the builds that have not started.
        for done, variant in enumerate(pool.map(_build, variants), 1):
            print(f"[{done}/{len(variants)}] {variant}", file=sys.stderr)
    print(f"{len(variants)} kernel variants are ready in {cache_directory()}")
    return 0


def _build(variant: Variant) -> Variant:
    build_kernel(variant.translate(), variant.compile_timeout)
    return variant
