"""Compiles generated code for a GPU, chooses its warps and stages, and launches it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from pypto_ops.errors import CompileError, LaunchError, LaunchTypeError
from pypto_ops.targets.triton import timing
from pypto_ops.targets.triton.codegen import Generated

# What launches the chosen binary, by all that Triton specializes on apart from integers.
Binaries = dict[tuple[Any, ...], Any]
_MOST_WARPS_WITH_ALL_REGISTERS = 8


class Options(NamedTuple):
    num_warps: int
    num_stages: int


def options_for(code: Generated) -> list[Options]:
    """The likeliest to be best comes first."""
    if code.has_product:
        warps = 8 if code.largest_value >= 128 * 128 else 4
        # With 4 warps, two blocks of 128 x 128 share a multiprocessor and fill each other's gaps.
        halved = [Options(4, 3)] if code.largest_value == 128 * 128 else []
        return [*(Options(warps, stages) for stages in (3, 4, 2)), *halved]
    warps = min(max(code.largest_value // 512, 1), 16)
    return [Options(n, 1) for n in dict.fromkeys((warps, max(warps // 2, 1), min(2 * warps, 16)))]


def fp32_precision(device: torch.device) -> str:
    """How products of fp32 are computed."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "fp64" if device.type == "cuda" and _has_fast_fp64(device) else "ieee"


@functools.cache
def _has_fast_fp64(device: torch.device) -> bool:
    """The tensor cores of an A100 or an H100 do fp64 as fast as its other cores do fp32."""
    return torch.cuda.get_device_capability(device) in ((8, 0), (9, 0))


def launch(
    code: Generated,
    function: Any,
    binaries: Binaries,
    args: list[Any],
    block_dim: int,
    device: torch.device,
) -> None:
    """On the current stream of `device`, which must be the current device."""
    aligned = (x.data_ptr() % 16 == 0 for x in args[: len(code.pointers)])
    key, grid = (device, args[-1], *aligned), (block_dim, 1, 1)
    if run := binaries.get(key):
        return run(*args)
    if triton.knobs.runtime.interpret:
        raise LaunchError(
            "TRITON_INTERPRET is set. Unset it; CPU tensors are interpreted without it"
        )
    builder = _Builder(code.name, function, args, device)
    candidates = options_for(code)
    candidates = list(dict.fromkeys([builder.sparing_registers(candidates[0]), *candidates]))
    if not code.is_repeatable or block_dim < timing.MIN_TUNED_BLOCKS:
        candidates = candidates[:1]
    work = (code.source, args[-1], block_dim.bit_length(), triton.__version__)

    def prepare(option: int) -> Callable[[], None]:
        return functools.partial(builder.fitting(candidates[option])[grid], *args)

    best = timing.fastest((work, candidates), len(candidates), prepare, device)
    run = builder.fitting(candidates[best or 0])[grid]
    run(*args)
    if best is not None:
        binaries[key] = run


@dataclass
class _Builder:
    name: str
    function: Any
    args: list[Any]
    device: torch.device

    def sparing_registers(self, options: Options) -> Options:
        """`options`, or if that spills, one with fewer stages or more warps that spills least."""
        warps = (options.num_warps, max(options.num_warps, _MOST_WARPS_WITH_ALL_REGISTERS))
        spills = {}
        for trial in itertools.product(warps, (options.num_stages, min(options.num_stages, 2))):
            binary = self.fitting(Options(*trial))
            binary[1, 1, 1]  # loads it
            spills[trial] = binary.n_spills
            if not binary.n_spills:
                break
        return Options(*min(spills, key=spills.__getitem__))

    def fitting(self, options: Options) -> Any:
        """A binary with as many of these stages as fit shared memory. Triton caches each."""
        limit = _shared_bytes(triton.runtime.driver.active, self.device)
        for stages in range(options.num_stages, 0, -1):
            binary = self._compile(options.num_warps, stages)
            if binary.metadata.shared <= limit:
                return binary
        raise CompileError(
            f"{self.name} needs {binary.metadata.shared} bytes of shared memory, and this GPU "
            f"has {limit}",
            fix="use smaller tiles",
        )

    def _compile(self, warps: int, stages: int) -> Any:
        try:
            # With no fusion each op rounds its result, as on every other target.
            return self.function.warmup(
                *self.args, grid=(1,), num_warps=warps, num_stages=stages, enable_fp_fusion=False
            )
        except (triton.TritonError, RuntimeError) as error:
            raise CompileError(f"Triton could not compile {self.name}: {error}") from error


@functools.cache
def _shared_bytes(driver: Any, device: torch.device) -> int:
    """The query is slow, and would be timed with the kernel."""
    return driver.utils.get_device_properties(device.index)["max_shared_mem"]


def made_current(device: torch.device, stream: Any) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current stream of the current device."""
    if stream is None and device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    is_usable = isinstance(stream, torch.cuda.Stream) and stream.device == device
    if stream is not None and not is_usable:
        raise LaunchTypeError(
            f"the stream must be None or a torch.cuda.Stream of {device}, got {stream!r}"
        )
    stack = contextlib.ExitStack()
    if device.index != torch.cuda.current_device():
        stack.enter_context(torch.cuda.device(device))
    if stream is not None:
        stack.enter_context(torch.cuda.stream(stream))
    return stack
