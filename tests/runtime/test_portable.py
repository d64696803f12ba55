"""The library avoids what Huawei's front end accepts, and then compiles to something else."""

import ast
import dis
import importlib
import inspect
from pathlib import Path

import pytest

from pypto_ops.frontend.dependencies import nested_code

FILES = sorted((Path(__file__).parents[2] / "kernels").glob("*/[a-z]*.py"))
MODULES = [
    importlib.import_module(f"pypto_ops.kernels.{file.parent.name}.{file.stem}") for file in FILES
]


def functions_of(module):
    values = [inspect.unwrap(x) for x in vars(module).values() if callable(x)]
    return [x for x in values if inspect.isfunction(x) and x.__module__ == module.__name__]


def test_a_helper_returns_only_at_its_end():
    """Otherwise a tile that it returns loses its mutex."""
    early = [
        (file.name, node.lineno)
        for file in FILES
        for function in ast.parse(file.read_text()).body
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Return) and node.value and node is not function.body[-1]
    ]
    assert FILES and early == []


def hidden_globals(function, callers):
    scope = function.__globals__
    steps = [x for code in nested_code(function.__code__) for x in dis.get_instructions(code)]
    for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}:
        value = scope.get(name)
        if name in scope and callers.get(name, value) != value:
            yield function.__name__, name
        elif inspect.isfunction(value) and value.__module__.startswith("pypto_ops.kernels."):
            yield from hidden_globals(value, scope | callers)


@pytest.mark.parametrize("module", MODULES, ids=[file.stem for file in FILES])
def test_a_callers_global_hides_none_of_a_helpers(module):
    """Huawei's front end looks a name up in the caller's module before the helper's own."""
    assert [x for function in functions_of(module) for x in hidden_globals(function, {})] == []
