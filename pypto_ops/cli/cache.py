"""Show or clear the cache of compiled kernels."""

from __future__ import annotations

import argparse
from collections import Counter

from pypto_ops.errors import ToolchainError
from pypto_ops.targets import cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")


def run(args: argparse.Namespace) -> int:
    directory = cache.cache_directory()
    try:
        if args.action == "clear":
            print(f"Removed {_entries(cache.clear())} from {directory}")
            return 0
        sizes = {path: path.stat().st_size for path in cache.entries()}
    except OSError as error:
        raise ToolchainError(f"cannot {args.action} the cache in {directory}: {error}") from error
    print(f"{directory}: {_entries(len(sizes))}, {sum(sizes.values()) / 2**20:.1f} MiB")
    for name, count in Counter(path.name.partition("-")[0] for path in sizes).items():
        print(f"  {name}: {count}")
    return 0


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
