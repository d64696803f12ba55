"""The `sim` target: the host engine with nothing put off, and the analyses of what it did."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from pypto_ops.analysis import garbage, sanitizer
from pypto_ops.analysis.advice import find_advice
from pypto_ops.analysis.costs import DEFAULT_CHIP
from pypto_ops.analysis.extents import unequal_extents
from pypto_ops.analysis.findings import Finding
from pypto_ops.analysis.order import Order
from pypto_ops.errors import (
    KernelWarning,
    LaunchError,
    Location,
    PortabilityWarning,
    SanitizerError,
    warn_at,
)
from pypto_ops.ir.enums import CoreKind
from pypto_ops.ir.fusion import fuse_if_on, fuse_vector_ops, is_fusion_on, may_change_results
from pypto_ops.ir.limits import broken_limits
from pypto_ops.ir.nodes import Kernel
from pypto_ops.ir.ops.debug import prints
from pypto_ops.ir.ops.sync import synchronizes_blocks
from pypto_ops.ir.passes.origins import written_params
from pypto_ops.ir.trace import Garbage, Leeway, Trace
from pypto_ops.runtime.selection import target_named
from pypto_ops.runtime.tally import tally
from pypto_ops.targets.ascend.device import core_limit
from pypto_ops.targets.host import build_executable
from pypto_ops.targets.host.codegen import generate
from pypto_ops.targets.host.executable import HostExecutable

_ACTIONS = ("raise", "warn", "off")
_RECORD_MEBIBYTES = 1024  # judging a record takes about as much again
_action: ContextVar[str | None] = ContextVar("findings", default=None)

# Each is called with every launch that runs to its end.
observers: list[Callable[[Order], None]] = []
# The last is the chip that is simulated, for which ops plan.
chips = [DEFAULT_CHIP]


@contextlib.contextmanager
def findings(action: str) -> Iterator[None]:
    """Sets what the sanitizer does with a finding inside the `with`: "raise", "warn" or "off".

    Outside it `PYPTO_FINDINGS` decides, and the default is to raise. A launch that leaves an
    allocation or a buffer, or whose cores all stop, cannot go on and raises in any case.
    """
    token = _action.set(_checked(action))
    try:
        yield
    finally:
        _action.reset(token)


def _checked(action: str) -> str:
    if action not in _ACTIONS:
        raise LaunchError(f"findings can be {', '.join(_ACTIONS)}; got {action!r}")
    return action


def _current_action() -> str:
    return _checked(_action.get() or os.environ.get("PYPTO_FINDINGS") or "raise")


def _leeway() -> Leeway:
    if _current_action() == "raise":
        return Leeway.none
    # torch_npu, which the stand-in imitates, cuts tensors out of larger blocks. So a script for a
    # board survives a read past one.
    return Leeway.pool if "npu" in target_named("sim").device_types else Leeway.allocation


def _record_limit() -> int:
    text = os.environ.get("PYPTO_SIM_RECORD_MIB") or str(_RECORD_MEBIBYTES)
    if not text.isdecimal() or not 0 < int(text) < 1 << 32:
        raise LaunchError(f"PYPTO_SIM_RECORD_MIB must be a positive number of MiB, got {text!r}")
    return int(text)


class SimTarget:
    name = "sim"
    device_types: tuple[str, ...] = ("cpu",)

    def workers(self, core: CoreKind) -> int:
        return core_limit(core) or chips[-1].cores(core)

    def emit(self, kernel: Kernel) -> str:
        return generate(fuse_if_on(kernel), traced=True).source

    def build(self, kernel: Kernel, timeout: float) -> Simulation:
        for error in broken_limits(kernel):
            assert error.location is not None
            warn_at(error.location, f"{error.rule}: {error.fix}")
        for location, text in kernel.extensions:
            warn_at(location, text, PortabilityWarning)
        return Simulation(kernel, timeout)


class _Verdict(NamedTuple):
    """What follows from a trace alone, and so holds for each launch that repeats it."""

    key: tuple[Any, ...]
    findings: list[Finding]
    advice: list[tuple[Location, str]]
    reruns: list[Garbage]


class Simulation:
    """Judges a kernel as it was written, and takes its results and times from the fused form.

    Fusion merges ops and their locks. That would blur the lines of a finding, and could hide a race
    that the kernel has under Huawei's compiler.
    """

    def __init__(self, kernel: Kernel, timeout: float):
        self._kernel, self._timeout = kernel, timeout
        self._executable = build_executable(kernel, timeout, traced=True)
        self._outputs = [kernel.params.index(param) for param in written_params(kernel)]
        self._pointers = [kernel.params.index(param) for param in self._executable.legend.pointers]
        self._last_verdict: _Verdict | None = None
        self._fusion_shows = may_change_results(kernel)
        self._uses_threads = not (prints(kernel) or synchronizes_blocks(kernel))

    @functools.cached_property
    def _fused_kernel(self) -> Kernel:
        return fuse_vector_ops(self._kernel)

    @functools.cached_property
    def _fused(self) -> HostExecutable:
        return build_executable(self._fused_kernel, self._timeout, traced=True)

    def _needs_fused_form(self) -> bool:
        """It costs a second build and a second run, so it is left out unless it would show."""
        shows = self._fusion_shows or bool(observers)
        return shows and is_fusion_on() and self._fused_kernel is not self._kernel

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        action = _current_action()
        fused = self._fused if self._needs_fused_form() else None
        before = _Snapshot([values[i] for i in self._outputs])
        if action == "off":
            trace = self._trace(fused or self._executable, values, block_dim, before, garbage.FIRST)
            _raise_fault(trace)
            _observe(trace)
            return
        trace = self._trace(self._executable, values, block_dim, before, garbage.FIRST)

        def finishes(fill: Garbage) -> bool:
            return self._rerun(values, block_dim, before, fill)[0].fault is None

        if trace.fault and garbage.reruns_for(trace) and finishes(garbage.ZEROS):
            read = garbage.guilty_read(trace, garbage.ZEROS, finishes)
            _report([garbage.explain_fault(trace, read)], "raise")
        _raise_fault(trace)
        order = None if fused else _observe(trace)
        _, found, advice, reruns = self._judge(trace, order, values)
        found = sanitizer.find_overshoots(trace) + found
        found = found or self._find_garbage(trace, values, before, reruns)
        extents = list(unequal_extents(trace))
        if fused:
            before.restore()
            fill = garbage.FIRST._replace(is_rerun=True)
            trace = self._trace(fused, values, block_dim, before, fill)
            _raise_fault(trace)
            _observe(trace)
        for location, message in advice:
            warn_at(location, message)
        for location, message in extents:
            warn_at(location, message, PortabilityWarning)
        _report(found, action)

    def _trace(
        self,
        executable: HostExecutable,
        values: Sequence[Any],
        block_dim: int,
        before: _Snapshot,
        fill: Garbage,
    ) -> Trace:
        """Leaves the record and the outputs that one thread would, and uses more where it can."""
        run = functools.partial(
            executable.trace, values, block_dim, fill, _record_limit(), _leeway()
        )
        # A delay counts events from the start of the launch, which only one thread can do.
        if self._uses_threads and not fill.delay and min(block_dim, torch.get_num_threads()) > 1:
            trace = run(on_threads=True)
            if trace.fault is None:
                return trace
            before.restore()
            self._uses_threads = False  # its next launch would most likely start over too
        return run()

    def _judge(self, trace: Trace, order: Order | None, values: Sequence[Any]) -> _Verdict:
        sizes = [0 if values[i] is None else values[i].nbytes for i in self._pointers]
        key, verdict = (trace.fingerprint(), trace.block_dim, sizes, chips[-1]), self._last_verdict
        if verdict is None or verdict.key != key:
            order = order or Order(trace)
            verdict = self._last_verdict = _Verdict(
                key,
                sanitizer.check(order),
                list(find_advice(order, sizes, chips[-1])),
                garbage.reruns_for(trace),
            )
        return verdict

    def _find_garbage(
        self, trace: Trace, values: Sequence[Any], before: _Snapshot, reruns: list[Garbage]
    ) -> list[Finding]:
        def matters(fill: Garbage) -> bool:
            return not self._rerun(values, trace.block_dim, before, fill)[1]

        for other in reruns:
            rerun, agrees = self._rerun(values, trace.block_dim, before, other)
            if not agrees:
                read = garbage.guilty_read(trace, other, matters)
                return [garbage.explain_garbage(trace, rerun, read)]
        return []

    def _rerun(
        self, values: Sequence[Any], block_dim: int, before: _Snapshot, other: Garbage
    ) -> tuple[Trace, bool]:
        """The second run, and whether it gave the first one's outputs. Those are kept."""
        outputs = [values[i] for i in self._outputs]
        result = _Snapshot(outputs)
        before.restore()
        try:
            rerun = self._trace(self._executable, values, block_dim, before, other)
            return rerun, rerun.fault is None and _Snapshot(outputs).contents == result.contents
        finally:
            result.restore()


def _raise_fault(trace: Trace) -> None:
    if trace.fault and trace.fault.kind in ("invalid", "limit", "trap"):
        raise trace.legend.error(trace.fault)
    if trace.fault:
        _report([sanitizer.fatal_finding(trace)], "raise")


def _observe(trace: Trace) -> Order | None:
    if not observers:
        return None
    order = Order(trace)
    for observe in observers:
        observe(order)
    return order


class _Snapshot:
    """The bytes of some tensors' allocations."""

    def __init__(self, tensors: list[Any]):
        storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
        self.contents = {
            storage.data_ptr(): bytes(
                (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            )
            for storage in storages
            if storage.nbytes()
        }

    def restore(self) -> None:
        for address, content in self.contents.items():
            ctypes.memmove(address, content, len(content))


def _report(found: list[Finding], action: str) -> None:
    tally.findings += len(found)
    if found and action == "raise":
        raise SanitizerError(found[0].kind, "\n\n".join(map(str, found)))
    for finding in found:
        warnings.warn(str(finding), KernelWarning, stacklevel=4)
