"""A kernel's parameters, read from its annotations."""

from __future__ import annotations

import inspect
from typing import Any

from pypto_ops.errors import CompileError, CompileTypeError, LaunchError, LaunchTypeError
from pypto_ops.frontend.operators import run_python
from pypto_ops.frontend.source import Source
from pypto_ops.ir.dtypes import DataType
from pypto_ops.runtime.parameters import Binding, Parameter, TilingParameter, parameter_for


class Signature:
    def __init__(self, source: Source, enclosing: dict[str, Any]):
        """`enclosing` holds the locals around the kernel, which postponed annotations may name."""
        self._signature = inspect.signature(source.function, follow_wrapped=False)
        arguments = source.tree.args
        nodes = arguments.posonlyargs + arguments.args
        if len(nodes) != len(self._signature.parameters):
            raise CompileTypeError(
                "a kernel cannot take *args, **kwargs or keyword-only parameters",
                location=source.locate(source.tree),
            )
        self.parameters: list[Parameter] = []
        for node, declared in zip(nodes, self._signature.parameters.values(), strict=True):
            try:
                annotation = declared.annotation
                if isinstance(annotation, str):
                    annotation = run_python(
                        eval, annotation, source.function.__globals__ | enclosing
                    )
                parameter = parameter_for(declared.name, annotation)
                if isinstance(parameter, TilingParameter) and node is not nodes[-1]:
                    raise CompileError("TilingData must be the last parameter")
            except CompileError as error:
                error.location = source.locate(node)
                raise
            self.parameters.append(parameter)

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One argument for each parameter."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchTypeError(str(error)) from None
        bound.apply_defaults()
        return bound.args

    def flatten(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """With the fields of the TilingData in its place, as it can change after a launch."""
        last = self.parameters[-1] if self.parameters else None
        if type(last) is not TilingParameter or not isinstance(args[-1], last.cls):
            return args
        return (*args[:-1], last.cls, *[getattr(args[-1], name) for name, _, _ in last.fields])

    def bind(self, args: tuple[Any, ...], dtypes: dict[str, DataType]) -> Binding:
        if len(args) != len(self.parameters):
            args = self.in_order(args, {})
        binding = Binding(dtypes)
        for parameter, value in zip(self.parameters, args, strict=True):
            try:
                parameter.bind(value, binding)
            except LaunchError as error:
                raise type(error)(f"argument {parameter.name}: {error}") from None
        return binding
