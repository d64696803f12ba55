"""Every error that the package raises, and the source positions that they point at."""

from __future__ import annotations

import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A place in a kernel's source. `caller` is the call that inlined this code, if any."""

    file: str
    line: int
    column: int
    text: str
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The source line with a caret under the column, then the calls that led to it."""
        source = self.text.lstrip()
        indent = len(self.text) - len(source)
        lines = [f"    {source}", "    " + " " * (self.column - 1 - indent) + "^"]
        call = self.caller
        while call is not None:
            lines.append(f"  called from {call}: {call.text.strip()}")
            call = call.caller
        return "\n".join(lines)


class PyptoError(Exception):
    """The base of all errors from this package."""


class CompileError(PyptoError, ValueError):
    """A kernel breaks a rule of the language. The front end fills in `location`."""

    def __init__(self, rule: str, fix: str | None = None, location: Location | None = None):
        super().__init__(rule)
        self.rule = rule
        self.fix = fix
        self.location = location

    def __str__(self) -> str:
        text = self.rule
        if self.location is not None:
            text = f"{self.location}: {text}\n{self.location.excerpt()}"
        return f"{text}\nFix: {self.fix}" if self.fix else text


class CompileTypeError(CompileError, TypeError):
    """A value in a kernel, or in its signature, is of the wrong kind."""


class UnknownNameError(CompileError, AttributeError):
    """The language has no function or constant of this name."""


class LaunchError(PyptoError, ValueError, RuntimeError):
    """A launch or an op was given something that it cannot run on."""


class LaunchTypeError(LaunchError, TypeError):
    """An argument does not have the type, rank or size that the kernel declares."""


class TrapError(LaunchError, IndexError):
    """A kernel called `pl.trap`. Ours do so at a bad index, where PyTorch raises `IndexError`."""


class SanitizerError(PyptoError, RuntimeError):
    """The simulator found mistakes that would show on a device. `kind` is that of the first.

    It is "race", "uninitialized", "out-of-bounds", "deadlock", "layout" or "sync".
    """

    def __init__(self, kind: str, text: str):
        super().__init__(kind, text)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class ToolchainError(PyptoError, RuntimeError):
    """A compiler is missing, failed or ran out of time."""


class KernelWarning(UserWarning):
    """A kernel is legal, but probably does not do what its author meant."""


class PortabilityWarning(UserWarning):
    """A kernel uses a form that this compiler takes, and Huawei's refuses."""


def warn_at(location: Location, message: str, kind: type[Warning] = KernelWarning) -> None:
    warnings.warn_explicit(message, kind, location.file, location.line)
