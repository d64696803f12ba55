"""Launches a kernel: finds the code whose guards the launch meets, and hands that to Triton."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from pypto_ops.ir.nodes import Kernel, PointerType
from pypto_ops.ir.ops.table import Role
from pypto_ops.targets.cache import cache_key
from pypto_ops.targets.triton import gpu
from pypto_ops.targets.triton.codegen import Generated, accessed, check_expressible, generate
from pypto_ops.targets.triton.symbolic import Scalar, evaluate

_MAX_REMEMBERED = 4096


@dataclass
class _Prepared:
    """What is cached for all launches that have the same integers and the same aliasing."""

    code: Generated
    function: Any
    numbers: list[int | float]  # the function's scalar arguments
    floats: list[int]  # the places of those that can differ from launch to launch
    binaries: gpu.Binaries = field(default_factory=dict)


class TritonExecutable:
    def __init__(self, kernel: Kernel):
        check_expressible(kernel)
        self._kernel = kernel
        self._reads, self._writes = accessed(kernel, Role.READ), accessed(kernel, Role.WRITE)
        self._pointers = [i for i, x in enumerate(kernel.params) if type(x.type) is PointerType]
        # Floats do not affect the generated code, and often differ from launch to launch.
        self._integers = [
            i
            for i, param in enumerate(kernel.params)
            if i not in self._pointers and not param.type.is_float()  # type: ignore[union-attr]
        ]
        self._versions: list[tuple[frozenset[int], Generated]] = []
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}

    def launch(self, values: Sequence[Any], block_dim: int, stream: Any) -> None:
        tensors = [values[i] for i in self._pointers]
        device, aliased = device_of(tensors), self._aliased(values)
        integers = [tuple(x) if type(x := values[i]) is list else x for i in self._integers]
        key = (aliased, block_dim, *integers, *(x is None for x in tensors))
        values = [*values, block_dim]
        prepared = self._prepared.get(key) or self._prepare(key, values, aliased)
        code, function = prepared.code, prepared.function
        numbers = prepared.numbers.copy()
        for at in prepared.floats:
            numbers[at] = _number(code.scalars[at], values)
        pointers = [_tensor(values[position], device) for position in code.pointers]
        args = [
            *pointers,
            *numbers,
            gpu.fp32_precision(device) if code.has_fp32_product else "ieee",
        ]
        if device.type == "cuda":
            with gpu.made_current(device, stream):
                gpu.launch(code, function, prepared.binaries, args, block_dim, device)
        else:
            from pypto_ops.targets.triton.interpreter import interpret

            interpret(function, block_dim, args)

    def _aliased(self, values: Sequence[Any]) -> frozenset[int]:
        """The pointers whose allocation is read through one and written through another."""
        spans = {}
        for i in self._reads | self._writes:
            if values[i] is not None:
                storage = values[i].untyped_storage()
                spans[i] = (start := storage.data_ptr(), start + storage.nbytes())
        return frozenset(
            position
            for i in self._reads & spans.keys()
            for j in self._writes & spans.keys()
            if spans[i][0] < spans[j][1] and spans[j][0] < spans[i][1]
            for position in (i, j)
        )

    def _prepare(
        self, key: tuple[Any, ...], values: Sequence[Any], aliased: frozenset[int]
    ) -> _Prepared:
        for shared, code in self._versions:
            if shared == aliased and all(evaluate(guard, values) for guard in code.guards):
                break
        else:
            code = generate(self._kernel, values, aliased)
            self._versions.append((aliased, code))
        if len(self._prepared) >= _MAX_REMEMBERED:
            self._prepared.clear()
        numbers = [_number(scalar, values) for scalar in code.scalars]
        floats = [at for at, scalar in enumerate(code.scalars) if scalar.dtype.is_float()]
        prepared = _Prepared(code, _load(code.name, code.source), numbers, floats)
        self._prepared[key] = prepared
        return prepared


def device_of(tensors: Sequence[torch.Tensor | None]) -> torch.device:
    return next((x.device for x in tensors if x is not None), torch.device("cpu"))


def _tensor(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device) if tensor is None else tensor


def _number(scalar: Scalar, values: Sequence[Any]) -> int | float:
    """Converts a scalar, since Triton takes an argument's dtype from its Python type."""
    return (float if scalar.dtype.is_float() else int)(evaluate(scalar, values))


@functools.cache
def _load(name: str, source: str) -> Any:
    """Imports generated source. Triton reads a function's text back through `linecache`."""
    module = ModuleType(f"pypto_triton_{cache_key(source)}")
    file = f"<{module.__name__}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return getattr(module, name)
