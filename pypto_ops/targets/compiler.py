"""Finds and runs an external compiler."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pypto_ops.errors import ToolchainError

CSRC = Path(__file__).parents[1] / "csrc"
_log = logging.getLogger(__name__)


class CompilerFailed(ToolchainError):
    output = ""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # changes when the compiler does, and needs no run of it

    @classmethod
    def find(cls, command: Sequence[str], fix: str) -> Compiler:
        path = shutil.which(command[0])
        if path is None:
            raise ToolchainError(f"the compiler {command[0]!r} was not found. {fix}")
        status = os.stat(path)
        identity = (os.path.realpath(path), status.st_size, status.st_mtime_ns, *command[1:])
        return cls((path, *command[1:]), repr(identity))

    def run(self, arguments: Sequence[str | Path], timeout: float) -> None:
        command = [*self.command, *map(str, arguments)]
        _log.info("%s", shlex.join(command))
        # In a process group of its own, so that a time-out also stops the programs that it starts.
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                raise ToolchainError(
                    f"{command[0]} did not finish within the compile_timeout of {timeout} seconds"
                ) from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if output:
            _log.info("%s", output)
        if process.returncode:
            error = CompilerFailed(f"the compiler failed: {shlex.join(command)}\n{output[-4000:]}")
            error.output = output
            raise error
