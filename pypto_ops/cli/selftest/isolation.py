"""Runs work in a process of its own, since a kernel may hang or take its process down."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_Work = Callable[[], Iterator[Any]]


class Stopped(Exception):
    """The process hung or crashed."""


def isolated(work: _Work, log: Path, timeout: float) -> Generator[Any, None, None]:
    """What `work` yields. Each item may take `timeout` seconds, and none may be None.

    The process's output, with each compiler's command, is added to `log`.
    """
    context = multiprocessing.get_context("spawn")  # CANN's runtime does not survive a fork
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, log, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(timeout):
            if (item := receiver.recv()) is None:
                return
            yield item
        raise Stopped(f"no answer within {timeout:g} seconds")
    except EOFError:
        process.join(timeout)
        code = process.exitcode or 0
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        raise Stopped(f"the process ended with {how}") from None
    finally:
        process.kill()
        process.join()


def _serve(work: _Work, log: Path, sender: Connection) -> None:
    # CANN's runtime writes to the descriptors, and not through `sys.stderr`.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    logger = logging.getLogger("pypto_ops")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    for item in work():
        sender.send(item)
    sender.send(None)
