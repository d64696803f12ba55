import ast
import inspect

import pytest

import pypto_ops.language as pl


@pytest.mark.parametrize("namespace", [pl, pl.system, pl.simt], ids=lambda x: x.__name__)
def test_each_function_has_a_def_and_a_docstring_in_its_source(namespace):
    """An editor reads the source and does not run it, so it cannot see what a factory makes."""
    functions = inspect.getmembers(namespace, inspect.isfunction)
    modules = {inspect.getmodule(function) for _, function in functions}
    documented = {
        (module.__name__, node.name)
        for module in modules
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node)
    }
    public = {(x.__module__, x.__name__) for name, x in functions if not name.startswith("_")}
    assert public
    assert public - documented == set()
