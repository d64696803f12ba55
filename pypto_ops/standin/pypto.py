"""`import pypto` for the stand-in. Scripts in PyPTO Pro use it only to pass options."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def options(name: str = "", **settings: Any) -> Iterator[None]:
    """A decorator or a `with` block. The settings steer Huawei's compiler, so they are unused."""
    yield
