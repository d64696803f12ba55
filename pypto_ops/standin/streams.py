"""Streams and events. Work on the stand-in is done when its call returns, so nothing waits."""

from __future__ import annotations

import itertools
import threading
import time

import torch

from pypto_ops.errors import LaunchError
from pypto_ops.standin import capture
from pypto_ops.standin.memory import Device, check_device

_handles = itertools.count()


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0) -> Stream:
        check_device(device)
        kind = torch.autograd.DeviceType.PrivateUse1.value
        return super().__new__(cls, stream_id=next(_handles), device_index=0, device_type=kind)

    def __enter__(self) -> Stream:
        self._context = stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__()

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        if capture.of(self):
            raise capture.refusal("Stream.synchronize")

    def wait_event(self, event: Event | torch.Event) -> None:
        if isinstance(event, Event):
            event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        if recording := capture.of(stream):
            recording.streams.add(self.stream_id)

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ):
        self._timed = enable_timing
        self._seconds: float | None = None
        self._capture: capture.Capture | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._capture = capture.of(stream or current_stream())
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        if self._capture in capture.active:
            raise capture.refusal("Event.synchronize")

    def wait(self, stream: Stream | None = None) -> None:
        if self._capture is not None:
            self._capture.streams.add((stream or current_stream()).stream_id)

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds on the host's clock, which say nothing about an NPU."""
        if not (self._timed and end_event._timed):
            raise LaunchError("elapsed_time needs both events to be made with enable_timing=True")
        if self._seconds is None or end_event._seconds is None:
            raise LaunchError("elapsed_time needs both events to have been recorded")
        return 1e3 * (end_event._seconds - self._seconds)


_default = Stream()
_thread = threading.local()


def default_stream(device: Device = None) -> Stream:
    check_device(device)
    return _default


def current_stream(device: Device = None) -> Stream:
    return getattr(_thread, "stream", default_stream(device))


def current_capture() -> capture.Capture | None:
    return capture.of(current_stream()) if capture.active else None


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _thread.stream = stream


class StreamContext:
    def __init__(self, stream: Stream | None):
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = current_stream()
        set_stream(self._stream)

    def __exit__(self, *exception: object) -> None:
        set_stream(self._previous)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
