"""Teaches DTensor the ops' sharding rules, as soon as a program imports it.

Importing DTensor from here would triple the time that `import pypto_ops` takes.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from pypto_ops._torch import OpOverload
from pypto_ops.errors import LaunchError
from pypto_ops.registry.sharding import Labels, Sharding

_DTENSOR = "torch.distributed.tensor"
_waiting: list[tuple[OpOverload, Callable[..., Sharding]]] = []


def register(op: OpOverload, rule: Callable[..., Sharding]) -> None:
    _waiting.append((op, rule))
    if _DTENSOR in sys.modules:
        _register_waiting()
    elif len(_waiting) == 1:
        sys.meta_path.insert(0, _ImportWatcher())


def _register_waiting() -> None:
    # The public `register_sharding` imports Dynamo, which may be what is importing DTensor now.
    from torch.distributed.tensor import DTensor

    from pypto_ops._torch.dtensor import RuntimeSchemaInfo

    while _waiting:
        op, rule = _waiting.pop()
        if op._schema.is_mutable:
            DTensor._op_dispatcher._custom_op_handlers[op] = functools.partial(_in_place, rule)
            continue
        DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
            op, functools.partial(_strategy, rule), RuntimeSchemaInfo(static_argnum=1)
        )


def _in_place(rule: Callable[..., Sharding], op: OpOverload, args: Any, kwargs: Any) -> None:
    """A write to a redistributed copy would be lost, so the written tensors decide the cut."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    sharding = rule(*(x.shape if isinstance(x, torch.Tensor) else x for x in args))
    tensors = [at for at, x in enumerate(args) if isinstance(x, torch.Tensor)]
    labels = dict(zip(tensors, (x for x in sharding.inputs if x is not None), strict=True))
    written = [at for at in tensors if op._schema.arguments[at].is_write]
    if not all(isinstance(args[at], DTensor) for at in written):
        raise LaunchError(f"{op} writes to a plain tensor, so its other operands must be plain too")
    mesh, first = args[written[0]].device_mesh, written[0]
    cuts = [labels[first][x.dim] if x.is_shard() else None for x in args[first].placements]
    local = list(args)
    for at in tensors:
        wanted = [
            Shard(labels[at].index(x)) if x and x in labels[at] else Replicate() for x in cuts
        ]
        x = args[at] if isinstance(args[at], DTensor) else DTensor.from_local(args[at], mesh)
        if at in written and list(x.placements) != wanted:
            name = op._schema.arguments[at].name
            raise LaunchError(f"{op} cannot write to {name} as {x.placements}: it needs {wanted}")
        local[at] = (x if at in written else x.redistribute(mesh, wanted))._local_tensor
    op(*local, **kwargs)


def _strategy(rule: Callable[..., Sharding], schema: Any) -> Any:
    from pypto_ops._torch.dtensor import OpStrategy, expand_to_full_mesh_op_strategy

    args = [torch.Size(x.shape) if isinstance(x, OpStrategy) else x for x in schema.args_schema]
    args += [argument.default_value for argument in schema.op._schema.arguments[len(args) :]]
    sharding = rule(*args)
    inputs = [labels for labels in sharding.inputs if labels is not None]
    # Every rank must choose alike, so the order of the choices cannot be a set's.
    cuts = dict.fromkeys([None, *(label for labels in inputs for label in labels)])

    def is_even(specs: Any) -> bool:
        return sharding.evenly is None or all(
            size % shares == 0
            for spec, given, labels in zip(specs, schema.args_strategy, inputs, strict=True)
            for size, shares, label in zip(given.shape, _shares(spec, labels), labels, strict=True)
            if label == sharding.evenly
        )

    expanded = expand_to_full_mesh_op_strategy(
        schema.get_mesh_from_args(),
        schema,
        [_placements(sharding, cut) for cut in cuts],
        input_index=len(sharding.outputs),
    )
    return OpStrategy([choice for choice in expanded.strategies if is_even(choice.input_specs)])


def _shares(spec: Any, labels: Labels) -> list[int]:
    """Into how many pieces each axis is cut."""
    shares = [1] * len(labels)
    for size, placement in zip(spec.mesh.shape, spec.placements, strict=True):
        if placement.is_shard():
            shares[placement.dim] *= size
    return shares


def _placements(sharding: Sharding, cut: Any) -> list[Any]:
    """Those of the outputs and then the inputs, when one axis of the mesh cuts along a label."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    def place(labels: Labels | None, otherwise: Any) -> Any:
        if cut is None or labels is None:
            return Replicate()
        return Shard(labels.index(cut)) if cut in labels else otherwise

    outputs = [place(labels, Partial()) for labels in sharding.outputs]
    addend = Partial() if outputs[0].is_partial() else Replicate()
    return outputs + [
        place(labels, addend if i in sharding.addends else Replicate())
        for i, labels in enumerate(sharding.inputs)
        if labels is not None
    ]


class _ImportWatcher:
    """An entry in `sys.meta_path` that registers the rules once DTensor has been imported."""

    _is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _DTENSOR or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_waiting()

        spec.loader.exec_module = execute_and_register
        return spec
