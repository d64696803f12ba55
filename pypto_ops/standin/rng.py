"""The operators with which a compiled checkpoint draws the same random numbers a second time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import DispatchKey, Tensor

from pypto_ops._torch import FakeTensorMode
from pypto_ops._torch.device import rng_prims


def register() -> None:
    """PyTorch's versions know only its own devices. Ours draws from the CPU's generator."""
    _extend(rng_prims.run_and_save_rng_state, first_operand=1)
    _extend(rng_prims.run_with_rng_state, first_operand=2)


def _extend(operator: Any, first_operand: int) -> None:
    on_cpu: Callable[..., Any] = operator.py_kernels[DispatchKey.CPU]
    select = operator.py_kernels.pop(DispatchKey.BackendSelect)

    def select_with_npu(*args: Any, **kwargs: Any) -> Any:
        # Torch 2.11 finds no device in an npu tensor.
        devices = [x.device.type for x in args[first_operand:] if isinstance(x, Tensor)]
        is_on_npu = "npu" in (*devices, rng_prims.get_device((), kwargs))
        return (on_cpu if is_on_npu else select)(*args, **kwargs)

    operator.py_impl(DispatchKey.PrivateUse1)(on_cpu)
    operator.py_impl(DispatchKey.BackendSelect)(select_with_npu)
    if operator is rng_prims.run_and_save_rng_state:

        def fake(mode: FakeTensorMode, *args: Any, **kwargs: Any) -> Any:
            with mode:
                return select_with_npu(*args, **kwargs)

        operator.python_key_table[FakeTensorMode] = fake
