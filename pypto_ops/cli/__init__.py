"""The `pypto-ops` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pypto_ops import __version__
from pypto_ops.cli import demo
from pypto_ops.errors import PyptoError

_COMMANDS = {
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pypto-ops")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args)
    except PyptoError as error:
        print(f"pypto-ops: {error}", file=sys.stderr)
        return 1
