"""A `@jit` kernel: its launch syntax, and one compiled variant per specialization."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from pypto_ops.errors import CompileError, LaunchError, LaunchTypeError
from pypto_ops.frontend.dependencies import Dependencies
from pypto_ops.frontend.source import Source
from pypto_ops.frontend.translate import translate
from pypto_ops.ir import nodes
from pypto_ops.ir.dtypes import DataType
from pypto_ops.ir.passes.origins import accessed_dtypes, written_params
from pypto_ops.ir.tile_type import is_int
from pypto_ops.locks import new_lock
from pypto_ops.runtime import huawei_compiler, tracing
from pypto_ops.runtime.npu_terms import NpuTerms
from pypto_ops.runtime.parameters import Binding, Declarations, PointerParameter
from pypto_ops.runtime.replay import note_launch
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.signature import Signature
from pypto_ops.runtime.tally import tally
from pypto_ops.runtime.tensors import check_readable, check_writable, is_abstract, is_on_npu
from pypto_ops.runtime.tilingkey import TilingKey
from pypto_ops.runtime.torch_dtypes import TO_TORCH
from pypto_ops.targets.base import MAX_BLOCK_DIM, Executable, Target

_builder: ContextVar[Callable[..., Any] | None] = ContextVar("builder", default=None)
_is_on_cpu = operator.attrgetter("is_cpu")


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """Inside it, a launch on fake tensors starts to compile its kernel on another thread.

    The first real launch waits for that. If it failed, that launch tries again and raises.
    """
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    token = _builder.set(pool.submit)
    try:
        yield
    finally:
        _builder.reset(token)
        pool.shutdown(wait=False)


@dataclass(frozen=True)
class Options:
    name: str
    auto_mutex: bool
    compile_timeout: float
    tiling_key: TilingKey | None
    datatype: dict[str, str]  # parameter -> the name of its dtype inside the kernel
    preloads: tuple[int, ...]  # empty without the pipeline transform


@dataclass(frozen=True)
class _Variant:
    executable: Executable
    outputs: tuple[str, ...]
    pointer_dtypes: dict[str, list[torch.dtype]]  # for each `Ptr` that cannot take every dtype
    npu_terms: NpuTerms


class Kernel:
    """Launch it as `kernel[stream, block_dim, tiling_key, dtypes](*args)`.

    `kernel(*args)` runs one block, and `kernel[block_dim](*args)` uses the current stream. The two
    dicts are given if, and only if, the kernel declares them.
    """

    def __init__(self, function: FunctionType, options: Options, enclosing: dict[str, Any]):
        functools.update_wrapper(self, function)
        self._options = options
        self._source = Source(function)
        self._signature = Signature(self._source, enclosing)
        self._variants: dict[Hashable, _Variant] = {}
        self._started: set[Hashable] = set()
        self._dependencies: Dependencies | None = None  # of the variants
        self._compiling = new_lock()
        self._check_datatype_names()

    def __repr__(self) -> str:
        return f"<kernel {self._options.name}>"

    @tracing.skipped_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self[None, 1](*args, **kwargs)

    @tracing.skipped_by_dynamo
    def __getitem__(self, config: Any) -> Callable[..., None]:
        if is_dynamo_compiling():
            torch._dynamo.graph_break(msg=tracing.NEEDS_AN_OP)
        if tracing.is_faking():
            return self._pass_over  # checking symbolic sizes would fix their values
        try:
            return self._configure(*(config if isinstance(config, tuple) else (config,)))
        except LaunchError as error:
            raise type(error)(f"{self._options.name}: {error}") from None

    def _pass_over(self, /, *args: Any, **kwargs: Any) -> None:
        if tracing.is_recording():
            raise LaunchError(f"{self._options.name}: {tracing.NEEDS_AN_OP}")

    def _configure(self, *config: Any) -> Launcher:
        stream, block_dim, *choices = (None, *config, None)[:2] if len(config) < 2 else config
        if not is_int(block_dim):
            # torch.jit.trace makes tensors of sizes.
            if isinstance(block_dim, torch.fx.Proxy) or tracing.is_recording():
                raise LaunchError(tracing.NEEDS_AN_OP)
            raise LaunchTypeError(f"block_dim must be an integer, got {block_dim!r}")
        if not 0 < block_dim <= MAX_BLOCK_DIM:
            raise LaunchError(f"block_dim must be from 1 to {MAX_BLOCK_DIM}, got {block_dim}")
        tiling_key, datatype = self._options.tiling_key, self._options.datatype
        if len(choices) != (tiling_key is not None) + bool(datatype):
            wanted = [getattr(tiling_key, "fields", ()), datatype]
            dicts = "".join(f", {{{', '.join(f'{n!r}: ...' for n in d)}}}" for d in wanted if d)
            raise LaunchError(f"launch it as kernel[stream, block_dim{dicts}](...)")
        key = tiling_key.check(choices[0]) if tiling_key else {}
        dtypes = self._check_dtypes(choices[-1]) if datatype else {}
        return Launcher(self, stream, block_dim, key, dtypes)

    def _check_datatype_names(self) -> None:
        parameters = {parameter.name for parameter in self._signature.parameters}
        taken = parameters | set(getattr(self._options.tiling_key, "fields", ()))
        for parameter, name in self._options.datatype.items():
            problem = None
            if parameter not in parameters:
                problem = f"datatype names {parameter!r}, which is not a parameter"
            elif name in taken:
                problem = f"the datatype name {name!r} is already a parameter or a tiling key"
            if problem:
                raise CompileError(problem, location=self._source.locate(self._source.tree))

    def _check_dtypes(self, choice: Any) -> dict[str, DataType]:
        names = self._options.datatype
        if not isinstance(choice, dict) or choice.keys() != names.keys():
            raise LaunchError(
                f"the dtypes must be a dict of exactly {', '.join(names)}; got {choice!r}"
            )
        by_name: dict[str, DataType] = {}
        for parameter, name in names.items():
            dtype = choice[parameter]
            if not isinstance(dtype, DataType) or dtype not in TO_TORCH:
                raise LaunchTypeError(f"the dtype of {parameter} cannot be {dtype!r}")
            if by_name.setdefault(name, dtype) is not dtype:
                raise LaunchError(f"{name} is given as both {by_name[name]} and {dtype}")
        return {parameter: choice[parameter] for parameter in names}

    def _translate(
        self, key: dict[str, int], binding: Binding, target: Target | None = None
    ) -> nodes.Kernel:
        options = self._options
        declarations = Declarations(binding.dtypes, iter(binding.shapes))
        arguments = {p.name: p.declare(declarations) for p in self._signature.parameters}
        constants = key | {options.datatype[name]: dtype for name, dtype in binding.dtypes.items()}
        return translate(
            self._source,
            options.name,
            declarations.params,
            arguments,
            constants,
            options.auto_mutex,
            options.preloads,
            checks_capacity=getattr(target, "has_ascend_buffers", True),
        )

    def _start_variant(
        self, submit: Callable[..., Any], target: Target, key: dict[str, int], binding: Binding
    ) -> None:
        identity = _identity(target, key, binding)
        self._drop_stale_variants()
        if identity not in self._variants and identity not in self._started:
            self._started.add(identity)
            # Translation stays on this thread: in Python 3.11, two parses at once can both fail.
            with contextlib.suppress(CompileError):
                submit(self._variant, target, key, binding, self._translate(key, binding, target))

    def _variant(
        self,
        target: Target,
        key: dict[str, int],
        binding: Binding,
        translated: nodes.Kernel | None = None,
    ) -> _Variant:
        identity = _identity(target, key, binding)
        if (variant := self._variants.get(identity)) is None:
            with self._compiling:
                if (variant := self._variants.get(identity)) is None:
                    kernel = translated or self._translate(key, binding, target)
                    if translated is None:  # what its helpers changed must not make it stale
                        self._dependencies = self._source.dependencies()
                    if target.name == "ascend":
                        executable = huawei_compiler.build(
                            target, self, kernel, key, binding.dtypes
                        )
                    else:
                        executable = target.build(kernel, self._options.compile_timeout)
                    outputs = tuple(param.name for param in written_params(kernel))
                    dtypes = self._pointer_dtypes(kernel, binding)
                    variant = _Variant(executable, outputs, dtypes, NpuTerms(kernel))
                    self._variants[identity] = variant
        return variant

    def _drop_stale_variants(self) -> None:
        if self._dependencies is None or self._dependencies.have_changed():
            with self._compiling:
                self._variants.clear()
                self._started.clear()
                self._dependencies = self._source.dependencies()

    def _pointer_dtypes(
        self, kernel: nodes.Kernel, binding: Binding
    ) -> dict[str, list[torch.dtype]]:
        accessed = {param.name: dtypes for param, dtypes in accessed_dtypes(kernel).items()}
        return {
            parameter.name: dtypes
            for parameter in self._signature.parameters
            if type(parameter) is PointerParameter and parameter.name in accessed
            if (dtypes := parameter.suitable_dtypes(accessed[parameter.name], binding))
        }


def _identity(target: Target, key: dict[str, int], binding: Binding) -> Hashable:
    return (target, *key.values(), *binding.dtypes.values(), *binding.shapes)


@dataclass(slots=True)
class Launcher:
    """A kernel with its brackets filled in."""

    kernel: Kernel
    stream: Any
    block_dim: int
    key: dict[str, int]
    dtypes: dict[str, DataType]

    @tracing.skipped_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        kernel = self.kernel
        if is_dynamo_compiling():
            torch._dynamo.graph_break(msg=tracing.NEEDS_AN_OP)
        if tracing.is_faking() or tracing.is_recording():
            return kernel._pass_over()
        binding = self._bind(args, kwargs)
        tensors = binding.tensors
        if any(map(is_abstract, tensors.values())):
            return self._rehearse(binding)
        kernel._drop_stale_variants()
        variant = kernel._variant(self._target(tensors), self.key, binding)
        self._check_tensors(variant, tensors)
        block_dim = self.block_dim
        if tensors and is_on_npu(next(iter(tensors.values()))):
            variant.npu_terms.check_formats(tensors)
            block_dim = variant.npu_terms.block_dim(block_dim, self.stream)
        tally.launches += 1
        variant.executable.launch(binding.values, block_dim, self.stream)
        note_launch(variant.executable, binding.values, block_dim)
        # Autograd must learn of the writes, or it would differentiate with stale values.
        torch._C._increment_version([tensors[name] for name in variant.outputs if name in tensors])

    def _rehearse(self, binding: Binding) -> None:
        """A launch on tensors that have no data."""
        tensors = binding.tensors
        if submit := _builder.get():
            self.kernel._start_variant(submit, self._target(tensors), self.key, binding)
        elif real := [name for name, tensor in tensors.items() if not is_abstract(tensor)]:
            others = ", ".join(name for name in tensors if name not in real)
            raise LaunchError(
                f"{self.kernel._options.name}: tensors must share a device, but there are real "
                f"ones ({', '.join(real)}) beside meta or fake ones ({others})"
            )

    def _check_tensors(self, variant: _Variant, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            try:
                check_readable(tensor)
                if name in variant.outputs:
                    check_writable(tensor)
                if (dtypes := variant.pointer_dtypes.get(name)) and tensor.dtype not in dtypes:
                    raise LaunchTypeError(
                        f"expected {dtypes[0]}, got {tensor.dtype}. Convert it with .to(), or "
                        "pass its bytes with .view()"
                    )
            except LaunchError as error:
                raise type(error)(
                    f"{self.kernel._options.name}: argument {name}: {error}"
                ) from None

    def translate(self, /, *args: Any, **kwargs: Any) -> nodes.Kernel:
        """The IR that these arguments would run."""
        return self.kernel._translate(self.key, self._bind(args, kwargs))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        try:
            return self.kernel._signature.bind(args, kwargs, self.dtypes)
        except LaunchError as error:
            if any(isinstance(x, torch.fx.Proxy) for x in (*args, *kwargs.values())):
                raise LaunchError(f"{self.kernel._options.name}: {tracing.NEEDS_AN_OP}") from None
            raise type(error)(f"{self.kernel._options.name}: {error}") from None

    def _target(self, tensors: dict[str, torch.Tensor]) -> Target:
        if all(map(_is_on_cpu, tensors.values())):  # far quicker than making devices
            return target_for("cpu")
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) > 1:
            places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
            raise LaunchError(f"{self.kernel._options.name}: tensors must share a device: {places}")
        return target_for(devices.pop().type)
