"""The record of an op. All that the package knows about an op is in one of these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pypto_ops._torch import OpOverload
from pypto_ops.registry import autocast as autocasting
from pypto_ops.registry import batching
from pypto_ops.registry.sharding import Sharding


@dataclass(frozen=True, eq=False)
class Op:
    """Its functions get every argument of the schema by position, with the defaults filled in."""

    # Exported programs store it, so a released schema must stay as it is.
    schema: str
    # `outputs(*args)` checks the arguments, and returns new tensors that nothing has written. It
    # runs on meta tensors for a plan, and as the op's fake on tensors whose sizes may be symbolic.
    outputs: Callable[..., Any] | None = None
    # `plan(plan, outputs, *args)` adds the steps that fill those outputs to a `Plan`.
    plan: Callable[..., None] | None = None
    # In place of those two, an op may be a function that calls other ops. Only such an op can have
    # keyword-only arguments, and under `torch.vmap` it follows the rules of the ops that it calls.
    composite: Callable[..., Any] | None = None
    # An input that shares storage with a written argument is copied first. With this it is not, and
    # the caller must see to it that no element is overwritten before it is read.
    allows_aliasing: bool = False

    # As `setup_context` and `backward` of `torch.library.register_autograd`.
    save: Callable[..., None] | None = None
    backward: Callable[..., Any] | None = None
    autocast: autocasting.Rule | None = None
    vmap: batching.Rule = batching.one_by_one
    sharding: Callable[..., Sharding] | None = None

    # The rest is for public ops.
    # The same in plain PyTorch. It must work in fp64 too.
    reference: Callable[..., Any] | None = None
    # The arguments of small calls that, between them, launch every variant of the op's kernels.
    samples: Callable[[], Iterable[tuple[Any, ...]]] | None = None
    # Each sample is run once for each of these numbers of leading arguments that need gradients.
    trained: tuple[int, ...] = (0,)
    # `has_gradient(*args)` is for an op in which only some calls have one.
    has_gradient: Callable[..., bool] = lambda *args: True
    # `layer_calls(layer)` gives, by name, the calls that a transformer `Layer` of any size would
    # make. The benchmarks time them all. Most tests take the first, so it should be the fullest.
    layer_calls: Callable[..., dict[str, tuple[Any, ...]]] | None = None
    # `npu_peers(torch_npu, *args)` gives, by name, functions of no arguments that do the same
    # with torch_npu's ops. If there are none, the benchmark's peer is the reference.
    npu_peers: Callable[..., dict[str, Callable[[], Any]]] | None = None

    # The op's cells in the tables of docs/ops.md, in Markdown.
    summary: str = ""
    operands: str = ""
    sharded_along: str = ""

    @functools.cached_property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    @functools.cached_property
    def overload(self) -> OpOverload:
        return getattr(torch.ops.pypto, self.name).default

    @functools.cached_property
    def argument_names(self) -> list[str]:
        return [argument.name for argument in self.overload._schema.arguments]

    @functools.cached_property
    def positional_count(self) -> int:
        return sum(not argument.kwarg_only for argument in self.overload._schema.arguments)

    @functools.cached_property
    def written(self) -> list[int]:
        """The positions of the arguments that the schema marks with `!`."""
        arguments = enumerate(self.overload._schema.arguments)
        return [at for at, x in arguments if x.alias_info and x.alias_info.is_write]

    @functools.cached_property
    def defaults(self) -> tuple[Any, ...]:
        return tuple(argument.default_value for argument in self.overload._schema.arguments)

    def with_defaults(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their defaults."""
        return (*args, *self.defaults[len(args) :])

    def by_position(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The arguments as the dispatcher would pass them on."""
        given = list(map(keywords.get, self.argument_names, self.with_defaults(args)))
        for argument in reversed(self.overload._schema.arguments):
            if not argument.has_default_value() or type(given[-1]) is not type(
                argument.default_value
            ):
                break
            if given[-1] != argument.default_value:
                break
            given.pop()
        return given

    def with_keywords(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Takes arguments that are all given by position to the form that the dispatcher needs."""
        count = self.positional_count
        return tuple(args[:count]), dict(
            zip(self.argument_names[count:], args[count:], strict=False)
        )

    def call(self, *args: Any) -> Any:
        """Calls the op as its record's functions are called."""
        positional, keywords = self.with_keywords(args)
        return self.overload(*positional, **keywords)

    def results(self, returned: Any, args: Sequence[Any]) -> list[torch.Tensor]:
        """All that a call gave: the tensors that it returned, and the arguments that it wrote."""
        outputs = [returned] if isinstance(returned, torch.Tensor) else list(returned or ())
        return outputs + [args[at] for at in self.written]

    def eager(self, *args: Any) -> Any:
        """Calls the reference as the op is called."""
        assert self.reference
        return self.reference(*self.with_defaults(args))


OPS: dict[str, Op] = {}


def public_ops() -> list[str]:
    return sorted(name for name, op in OPS.items() if op.samples)
