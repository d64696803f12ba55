"""The calls into `torch_npu._C` with which a launch avoids building a `Stream` object."""

from __future__ import annotations

from pypto_ops.standin import limits, streams


def _npu_getCurrentStream(device: int) -> tuple[int, int, int]:
    stream = streams.current_stream(device)
    return stream.stream_id, stream.device_index, stream.device_type


def _npu_getCurrentRawStream(device: int) -> int:
    return streams.current_stream(device).npu_stream


def _npu_get_stream_res_limit(
    stream_id: int, device_index: int, device_type: int, type: int
) -> int:
    return limits.limit_of(stream_id, type)
