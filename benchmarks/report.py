"""Prints results as Markdown tables, and writes them to files with a plot."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from timing import describe_machine
from tqdm import tqdm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The flags in /proc/cpuinfo, on x86 and on Arm, of the instructions that multiply a dtype.
_NATIVE_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "int8": {"avx512_vnni", "avx_vnni", "asimddp"},
}
_Item = TypeVar("_Item")


def is_emulated(dtype: str) -> bool:
    """A lead over a peer that has to emulate the dtype says little."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return dtype in _NATIVE_FLAGS and _NATIVE_FLAGS[dtype].isdisjoint(flags)


def options(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--seconds", type=float, default=seconds, help="for each case")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.md and STEM.svg")
    return parser


def progress(items: Iterable[_Item]) -> Iterable[_Item]:
    return tqdm(list(items), leave=False, disable=None)


def require_match(case: str, ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> None:
    our_error, eager_error = ((x.double() - exact).norm() for x in (ours, eager))
    if not our_error <= 2 * eager_error:
        raise SystemExit(f"{case} is wrong: off by {our_error}, and eager by {eager_error}")


def plot(ratios: dict[str, float], title: str, label: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(title=title, xlabel=label)
    figure.savefig(path)


class Report:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._ratios: dict[str, float] = {}
        self._section: list[float] = []
        self._title = ""
        self.say(describe_machine())

    def say(self, line: str) -> None:
        self._lines.append(line)
        tqdm.write(line)

    def begin(self, title: str, peers: Sequence[str]) -> None:
        self._title, self._section = title, []
        self.say(f"\n| {title} | pypto (ms) | {' | '.join(peers)} | ratio to the faster |")
        self.say("|---" + "|---:" * (len(peers) + 2) + "|")

    def add(self, case: str, seconds: dict[str, float], dtype: str = "fp32") -> None:
        """Our time comes first."""
        ours, *others = seconds.values()
        ratio = min(others) / ours
        if is_emulated(dtype):
            case += " (emulated, so in no mean)"
        else:
            self._section.append(ratio)
        self._ratios[f"{self._title}, {case}"] = ratio
        times = " | ".join(f"{1e3 * time:.4g}" for time in seconds.values())
        self.say(f"| {case} | {times} | {ratio:.2f} |")

    def end(self) -> None:
        if not self._section:
            return
        mean, lowest = statistics.geometric_mean(self._section), min(self._section)
        self.say(f"\n{self._title}: geometric mean {mean:.2f}x, lowest {lowest:.2f}x")

    def save(self, stem: Path | None) -> None:
        if stem:
            Path(f"{stem}.md").write_text("\n".join(self._lines) + "\n")
            label = "speed relative to the fastest peer"
            plot(self._ratios, describe_machine(), label, Path(f"{stem}.svg"))
