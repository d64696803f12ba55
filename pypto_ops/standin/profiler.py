"""`torch_npu.profiler` for the stand-in. It records the host's calls, and no device's times."""

from __future__ import annotations

import enum
import os
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.profiler
from torch.profiler import ProfilerAction as ProfilerAction

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
# These choose what a board's hardware counts, so they have no effect here.
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache "
    "MemoryAccess AiCoreNone",
)
ExportType = enum.Enum("ExportType", "Db Text")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")


class _ExperimentalConfig:
    def __init__(self, *args: Any, **settings: Any):
        pass


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    return torch.profiler.schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first
    )


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Writes `trace_view.json` where a board does. Its tables of kernels' times are left out."""

    def write(profiler: profile) -> None:
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        run = Path(dir_name or ".") / f"{worker}_{time.time_ns()}_ascend_pt"
        profiler.export_chrome_trace(str(run / "ASCEND_PROFILER_OUTPUT" / "trace_view.json"))

    return write


class profile:
    """Like torch_npu's, and unlike PyTorch's, it has no `key_averages` or `events`."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], Any] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ):
        self._host = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=(lambda _: on_trace_ready(self)) if on_trace_ready else None,
            **options,
        )
        self.start, self.stop, self.step = self._host.start, self._host.stop, self._host.step
        self.add_metadata = self._host.add_metadata
        self.add_metadata_json = self._host.add_metadata_json

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def step_num(self) -> int:
        return self._host.step_num

    def export_chrome_trace(self, output_path: str) -> None:
        Path(output_path).parent.mkdir(parents=True, exist_ok=True)
        self._host.export_chrome_trace(str(output_path))
