"""Stand-in tensors are host memory under another label. These functions change the label."""

from __future__ import annotations

from typing import Any

import torch

from pypto_ops.errors import LaunchError

HOST = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

Device = torch.device | str | int | None


def check_device(device: Device) -> None:
    """Refuses anything but the one device. None and a negative index mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise LaunchError(f"expected an npu device, got {device}")
        device = device.index
    if device is not None and device > 0:
        raise LaunchError(f"there is no npu:{device}; the stand-in has one device, npu:0")


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    """The `npu` tensor that shares a CPU tensor's memory."""
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _view_like(tensor, blank, _device_storage(tensor.untyped_storage()))


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The CPU tensor that shares an `npu` tensor's memory."""
    blank = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return _view_like(tensor, blank, tensor.untyped_storage().host)  # type: ignore[attr-defined]


def rebind(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Makes `tensor` a view of the same elements as `source`."""
    return _view_like(source, tensor, source.untyped_storage())


def intercept_storage_allocation() -> None:
    """`deepcopy` and `torch.load` allocate bare storages, for which a Python device crashes."""
    allocate = torch.UntypedStorage.__new__

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "npu":
            return allocate(cls, *args, **kwargs)
        check_device(device)
        return _device_storage(allocate(cls, *args))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment]


def _device_storage(owner: torch.UntypedStorage) -> torch.UntypedStorage:
    # CPU kernels get `host` and not `owner`, which they could resize and so move.
    borrow = torch._C._construct_storage_from_data_pointer
    storage: Any = borrow(owner.data_ptr(), torch.device("npu", 0), owner.nbytes())
    storage.host = borrow(owner.data_ptr(), HOST, owner.nbytes())
    storage.host.owner = owner
    return storage


def _view_like(model: torch.Tensor, tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, model.storage_offset(), model.shape, model.stride()
    )
    torch._C._set_conj(tensor, model.is_conj())
    torch._C._set_neg(tensor, model.is_neg())
    return tensor
