"""What torch_npu asks of a launch on npu tensors, whichever target runs it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.ir import nodes as n
from pypto_ops.ir.enums import TensorLayout
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.targets.ascend import device


class NpuTerms:
    def __init__(self, kernel: n.Kernel):
        self._name = kernel.name
        self._core = device.limiting_core(kernel)
        self._adapts_to_blocks = any(map(_asks_for_block_num, kernel.programs))
        self._read_by_rows = {name for x in kernel.programs for name in _read_by_rows(x)}

    def check_formats(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._read_by_rows and device.has_private_format(tensor):
                raise LaunchError(
                    f"{self._name}: argument {name} is stored in one of torch_npu's private "
                    "formats, such as FRACTAL_NZ, and the kernel takes it by rows. Convert it "
                    "with torch_npu.npu_format_cast(x, 2), or declare it as pl.NZ"
                )

    def block_dim(self, asked: int, stream: Any) -> int:
        """Lowered to the stream's limit on cores, as in Huawei's launcher."""
        limit = device.core_limit(self._core, stream)
        if limit is None or asked <= limit:
            return asked
        if not self._adapts_to_blocks:
            raise LaunchError(
                f"{self._name}: block_dim is {asked}, and the stream is limited to {limit} "
                f"{self._core.value} cores. Share out the work by pl.get_block_num(), so that "
                "fewer blocks can do it"
            )
        return limit


def _asks_for_block_num(program: n.Program) -> bool:
    inputs = (x for statement in n.walk(program.body) for x in n.inputs_of(statement))
    return any(isinstance(x, n.CoreQuery) and x.what == "block_num" for x in inputs)


def _read_by_rows(program: n.Program) -> set[str]:
    """The parameters that are accessed through a tensor that is not NZ."""
    origins = Origins(program)
    calls = (x for x in n.walk(program.body) if isinstance(x, n.Op))
    return {
        origin.name
        for call in calls
        for value in call.args.values()
        if isinstance(value, n.Tensor) and value.layout is not TensorLayout.NZ
        for origin in origins.of(value.pointer)
        if isinstance(origin, n.Param)
    }
