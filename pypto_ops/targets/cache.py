"""The on-disk cache of compiled binaries. It is disposable: any entry can be built again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pypto_ops.errors import ToolchainError

_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_DIGITS = 32
_ANY_KEY = "[0-9a-f]" * _KEY_DIGITS
_SCRATCH_PREFIX = "pypto-build-"
_ABANDONED_AFTER_SECONDS = 24 * 3600
_DEFAULT_MEBIBYTES = 4096
_in_use: set[Path] = set()  # by this process, which never trims them


def cache_directory() -> Path:
    if chosen := os.environ.get("PYPTO_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pypto-ops"


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_KEY_DIGITS]


def cached_library(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """The shared library for `key`. On a miss, `build` must write the path that it is given.

    That path is in a private directory, and is renamed into place once it is whole. So processes
    need no lock: two that race build the same bytes, and the second replaces the first.
    """
    path = cache_directory() / f"{name}-{key}.so"
    _in_use.add(path)
    try:
        _require_private(path.parent)
        if not _is_intact(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=path.parent) as scratch:
                built = Path(scratch) / path.name
                build(built)
                _seal(built)
                built.replace(path)
            _trim()
    except OSError as error:
        raise ToolchainError(
            f"cannot use the kernel cache in {path.parent}: {error}. "
            "Set PYPTO_CACHE_DIR to a writable directory."
        ) from error
    return path


def stored_choice(key: str) -> int:
    """What a tuner found to be the best of its options, or -1."""
    try:
        return int((cache_directory() / f"tuning-{key}.txt").read_text())
    except (OSError, ValueError):
        return -1


def store_choice(key: str, index: int) -> None:
    with contextlib.suppress(OSError):  # the next process will then tune again
        cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        (cache_directory() / f"tuning-{key}.txt").write_text(f"{index}\n")


def any_library(name: str) -> Path | None:
    """The newest intact library of this name, whatever its key."""
    _require_private(cache_directory())
    newest_first = sorted(entries(name), key=lambda path: -path.stat().st_mtime_ns)
    return next(filter(_is_intact, newest_first), None)


def entries(name: str = "*") -> list[Path]:
    return sorted(cache_directory().glob(f"{name}-{_ANY_KEY}.so"))


def clear() -> int:
    """Removes the entries and counts them. Others' files, and builds under way, stay."""
    found = [*entries(), *cache_directory().glob(f"tuning-{_ANY_KEY}.txt")]
    for path in found:
        path.unlink(missing_ok=True)
    _remove_abandoned_builds()
    return len(found)


def _require_private(directory: Path) -> None:
    """Whoever can write there can run code in this process."""
    if not directory.is_dir():
        return
    status = directory.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        raise ToolchainError(
            f"the kernel cache in {directory} belongs to another user, or anyone can write to it. "
            "Set PYPTO_CACHE_DIR to a directory of your own."
        )


def _size_limit() -> int:
    text = os.environ.get("PYPTO_CACHE_MIB") or str(_DEFAULT_MEBIBYTES)
    if not text.isdecimal():
        raise ToolchainError(f"PYPTO_CACHE_MIB must be a whole number, got {text!r}")
    return int(text) << 20


def _trim() -> None:
    """Removes the entries that were used longest ago, until the rest fit the limit."""
    statuses = {}
    for path in entries():
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            statuses[path] = path.stat()
    excess = sum(status.st_size for status in statuses.values()) - _size_limit()
    for path in sorted(statuses, key=lambda path: statuses[path].st_atime):
        if excess > 0 and path not in _in_use:
            path.unlink(missing_ok=True)
            excess -= statuses[path].st_size
    _remove_abandoned_builds()


def _remove_abandoned_builds() -> None:
    for scratch in cache_directory().glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)


# Loading a truncated library kills the process, so each ends in a digest. Loaders ignore it.
def _seal(path: Path) -> None:
    with path.open("r+b") as library:
        library.write(_digest(path, library.read()))


def _is_intact(path: Path) -> bool:
    data = path.read_bytes() if path.exists() else b""
    return data[-_DIGEST_BYTES:] == _digest(path, data[:-_DIGEST_BYTES])


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
