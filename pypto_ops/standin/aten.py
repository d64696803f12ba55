"""ATen on the stand-in device: each op runs its CPU kernel on the same memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pypto_ops._torch import DisableAutocast, OpOverload
from pypto_ops._torch.device import (
    all_op_names,
    allows_numbers_as_tensors,
    has_kernel_for_dispatch_key,
)
from pypto_ops.errors import LaunchError
from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin import capture, memory, streams
from pypto_ops.standin.memory import CPU_KERNEL, HOST, on_device, on_host, rebind

aten = torch.ops.aten

# Their CPU kernels touch only sizes and strides, so they take an npu tensor as it is.
_VIEWS = {
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# Without hardware support, ATen's 16-bit CPU products are many times slower than fp32 ones.
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv", "convolution"}
_HALVES = ({torch.float16}, {torch.bfloat16})

_library = torch.library.Library("aten", "IMPL")


def register(replacements: dict[str, Callable[..., Any]]) -> None:
    """One kernel per op, because a catch-all Python fallback trips an assertion in Inductor."""
    kernels: dict[str, Callable[..., Any]] = {}
    for qualified in all_op_names():
        namespace, name = qualified.split("::")
        if namespace == "aten" and has_kernel_for_dispatch_key(qualified, "CPU"):
            kernels[name] = functools.partial(_redispatch if name in _VIEWS else forward, name)
    kernels |= {
        "convolution": functools.partial(forward, "convolution"),
        "convolution_backward": functools.partial(forward, "convolution_backward"),
        "copy_": _copy,
        "_to_copy": _to_copy,
        # Some derivatives ask for these. The CPU's has no memory that could be relabelled.
        "_efficientzerotensor": torch.zeros,
        "resize_": _resize,
        "set_": skipped_by_dynamo(lambda tensor: rebind(tensor, tensor.new_empty(0))),
        "record_stream": lambda tensor, stream: None,
    }
    for name, kernel in (kernels | replacements).items():
        _library.impl(name, kernel, "PrivateUse1")
    _library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


@functools.cache
def _overload(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@skipped_by_dynamo
def _redispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _overload(name).redispatch(CPU_KERNEL, *args, **kwargs)


@skipped_by_dynamo
def forward(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the CPU's kernel of this op on npu tensors."""
    if recording := streams.current_capture():
        op = _HostCall(_overload(name), args, kwargs).op  # which checks the operands' devices
        return capture.record_op(recording, op, functools.partial(_run, name), args, kwargs)
    return _run(name, *args, **kwargs)


def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = _HostCall(_overload(name), args, kwargs)
    is_product = name.partition(".")[0].rstrip("_") in _PRODUCTS
    with DisableAutocast():  # or the CPU's autocast would act on npu tensors
        return call.run_in_fp32() if is_product and call.dtypes in _HALVES else call.run()


class _HostCall:
    """One call of an op, with its `npu` operands relabelled as CPU tensors."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.op: Any = op
        self.dtypes: set[torch.dtype] = set()
        self.written: list[tuple[torch.Tensor, torch.Tensor]] = []  # on the device, on the host
        formals = op._schema.arguments
        self.args = [self._operand(*pair) for pair in zip(formals, args, strict=False)]
        self.kwargs = {
            f.name: self._operand(f, kwargs[f.name]) for f in formals if f.name in kwargs
        }

    def run(self) -> Any:
        return self._finish(self.op(*self.args, **self.kwargs))

    def run_in_fp32(self) -> torch.Tensor:
        args = [x.float() if isinstance(x, torch.Tensor) else x for x in self.args]
        out = {"out": self.kwargs["out"].float()} if "out" in self.kwargs else {}
        result = self.op(*args, **self.kwargs | out)
        if self.written:
            return self._finish(self.written[0][1].resize_(result.shape).copy_(result))
        return self._finish(result.to(*self.dtypes))

    def _operand(self, formal: torch.Argument, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(formal, value)
        if isinstance(value, list | tuple):
            return [self._operand(formal, item) for item in value]
        if isinstance(value, torch.device):
            memory.check_device(value)
            return HOST
        if isinstance(value, int | float | complex) and isinstance(formal.type, torch.TensorType):
            # `x & 1` arrives at the Tensor overload with a bare number, which few of them accept.
            if not allows_numbers_as_tensors(self.op._opname):
                self.op = self.op.overloadpacket
        return value

    def _tensor(self, formal: torch.Argument, tensor: torch.Tensor) -> torch.Tensor:
        self.dtypes.add(tensor.dtype)
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        if tensor.is_cpu:
            # As on any accelerator, scalars and the indices of `x[...]` may stay on the host.
            if not is_written and (tensor.dim() == 0 or formal.name == "indices"):
                return tensor
            raise LaunchError(
                "Expected all tensors to be on the same device, but found npu:0 and cpu: "
                f"argument {formal.name!r} of {self.op} is on cpu"
            )
        host = on_host(tensor)
        if is_written:
            if host.numel() == 0:  # an empty `out=` gets memory that the kernel can grow
                host = torch.empty_like(host)
            self.written.append((tensor, host))
        return host

    def _finish(self, result: Any) -> Any:
        for tensor, host in self.written:
            if tensor.numel():
                memory.write_back(tensor, host)
                if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                    tensor.as_strided_(host.shape, host.stride())
            elif tensor.shape != host.shape:
                rebind(tensor, on_device(host))
        return self._result(result)

    def _result(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._result, value))
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, host in self.written:
            if host is value:
                return tensor
        return on_device(value)


@skipped_by_dynamo
def _copy(out: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if recording := streams.current_capture():
        if (out.is_cpu or source.is_cpu) and not non_blocking:
            raise capture.refusal("a blocking copy to or from the host")
        recording.steps.append(functools.partial(_copy, memory.alias(out), memory.alias(source)))
        return out
    to, origin = (x if x.is_cpu else on_host(x) for x in (out, source))
    to.copy_(origin)
    if not out.is_cpu:
        memory.write_back(out, to)
    return out


@skipped_by_dynamo
def _to_copy(tensor: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Always blocks, or ATen would ask for pinned memory, which a Python device cannot supply."""
    if non_blocking and streams.current_capture():
        options.pop("pin_memory", None)
        return _copy(torch.empty_like(tensor, **options), tensor, non_blocking)
    return _redispatch("_to_copy", tensor, **options)


@skipped_by_dynamo
def _resize(tensor: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    needed = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    old = on_host(tensor).untyped_storage()
    if needed > old.nbytes():
        grown = torch.empty(needed, dtype=torch.uint8, device=HOST)
        grown.untyped_storage()[: old.nbytes()].copy_(old)
        view = grown.view(tensor.dtype)[tensor.storage_offset() :]
        rebind(tensor, on_device(view))
    return aten.resize_.default.redispatch(CPU_KERNEL, tensor, size, **options)
