"""`torch.npu.NPUGraph`: PyTorch's ops and kernel launches, recorded once and replayed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto_ops._torch import DisableAutocast
from pypto_ops.errors import LaunchError
from pypto_ops.runtime.simulation import Simulation
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import is_on_npu
from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin import capture, streams
from pypto_ops.standin.streams import Stream
from pypto_ops.targets.host.executable import HostExecutable

Pool = tuple[int, int]
_pools = itertools.count(1)
_side_stream = Stream()


def graph_pool_handle() -> Pool:
    """A graph keeps its own tensors alive here, so graphs that share a pool share no memory."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return streams.current_capture() is not None


class NPUGraph:
    def __init__(self) -> None:
        self._capture: capture.Capture | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        stream = streams.current_stream()
        if self._capture is not None:
            raise LaunchError("this NPUGraph holds a capture already; reset it, or make a new one")
        if stream is streams.default_stream():
            raise LaunchError("an NPUGraph cannot be captured on the default stream")
        if capture.of(stream):
            raise LaunchError("this stream is being captured already")
        _intercept_launches()
        self._stream, self._pool = stream, pool or graph_pool_handle()
        self._capture = capture.Capture({stream.stream_id})
        capture.active.append(self._capture)

    def capture_end(self) -> None:
        if self._capture not in capture.active or streams.current_stream() is not self._stream:
            raise LaunchError("capture_end must follow capture_begin, on the same stream")
        capture.active.remove(self._capture)

    @skipped_by_dynamo
    def replay(self) -> None:
        steps = self._finished().steps
        if is_current_stream_capturing():
            raise LaunchError("an NPUGraph cannot be replayed on a stream that is being captured")
        with torch.inference_mode(), DisableAutocast():
            for step in steps:
                step()

    def reset(self) -> None:
        if self._capture in capture.active:
            capture.active.remove(self._capture)
        self._capture = None

    def pool(self) -> Pool:
        self._finished()
        return self._pool

    def _finished(self) -> capture.Capture:
        if self._capture is None or self._capture in capture.active:
            raise LaunchError("this NPUGraph holds no finished capture")
        return self._capture


class graph:
    """Captures the work inside the `with`, on a side stream."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ):
        self._graph, self._pool, self._stream = npu_graph, pool, stream or _side_stream

    def __enter__(self) -> None:
        with streams.stream(self._stream):
            self._graph.capture_begin(self._pool)
        self._previous = streams.current_stream()
        streams.set_stream(self._stream)

    def __exit__(self, kind: type | None, *exception: object) -> None:
        try:
            self._graph.reset() if kind else self._graph.capture_end()
        finally:
            streams.set_stream(self._previous)


@functools.cache
def _intercept_launches() -> None:
    """Patched in, so that a process which captures nothing pays nothing for it."""
    for kind in (HostExecutable, Simulation):
        kind.launch = _capturable(kind.launch)  # type: ignore[method-assign]


def _capturable(launch: Callable[..., None]) -> Any:
    def launch_or_record(self: Any, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        recording = capture.of(stream) if isinstance(stream, Stream) else streams.current_capture()
        if recording is None or not all(is_on_npu(x) for x in values if torch.is_tensor(x)):
            return launch(self, values, block_dim, stream)
        fixed = capture.by_value(list(values))

        def step() -> None:
            tally.launches += 1
            launch(self, fixed, block_dim, None)

        tally.launches -= 1  # the caller has counted it, but it is the replays that run it
        recording.steps.append(step)

    return launch_or_record
