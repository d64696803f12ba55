"""The on-disk cache of compiled binaries. It is disposable: any entry can be built again."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from pypto_ops.errors import ToolchainError

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("PYPTO_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pypto-ops"


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cached_library(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """The shared library for `key`. On a miss, `build` must write the path that it is given.

    That path is in a private directory, and is renamed into place once it is whole. So processes
    need no lock: two that race build the same bytes, and the second replaces the first.
    """
    path = cache_directory() / f"{name}-{key}.so"
    try:
        if not _is_intact(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="build-", dir=path.parent) as scratch:
                built = Path(scratch) / path.name
                build(built)
                _seal(built)
                built.replace(path)
    except OSError as error:
        raise ToolchainError(
            f"cannot use the kernel cache in {path.parent}: {error}. "
            "Set PYPTO_CACHE_DIR to a writable directory."
        ) from error
    return path


# Loading a truncated library kills the process, so each ends in a digest. Loaders ignore it.
def _seal(path: Path) -> None:
    with path.open("r+b") as library:
        library.write(_digest(path, library.read()))


def _is_intact(path: Path) -> bool:
    data = path.read_bytes() if path.exists() else b""
    return data[-_DIGEST_BYTES:] == _digest(path, data[:-_DIGEST_BYTES])


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
