"""Writes a spec as the source of a PyPTO Pro module: a TilingData class and one kernel.

Sizes, strides and constants all travel in the TilingData, so the text depends on none of them.
"""

from __future__ import annotations

import ast
import inspect
import textwrap

from pypto_ops.errors import LaunchError
from pypto_ops.frontend.source import parse
from pypto_ops.generate.kinds.base import PL_DTYPES, Kind, indent
from pypto_ops.generate.spec import Spec
from pypto_ops.kernels.common import chunks, functions, integers, scalars

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "int_add": "+", "int_mul": "*"}
_LONGEST_TERM = 160

_MODULE = '''\
"""{formula}"""

from dataclasses import dataclass

import pypto_ops.language as pl
{imports}


@dataclass
class Tiling:
{fields}


@pl.jit(tiling_key={key})
def {name}(
{parameters}
    tiling: Tiling,
):
{body}
'''


def write_module(kind: Kind) -> str:
    spec = kind.spec
    if kind.chunk is None:
        raise LaunchError("this kernel spec has more live values than fit the UB")
    dtypes = kind.parameters()
    numbers = (name for name in spec.scalars if name not in spec.tensors)
    fields = [*kind.fields(), *(f"{x}: {'int' if spec.scalars[x] else 'float'}" for x in numbers)]
    key, body = kind.key.__name__, kind.body()
    return _MODULE.format(
        formula=_formula(spec),
        imports=_imports(kind, f"{key}\n{body}"),
        fields=indent(fields),
        key=key,
        name=kind.name,
        parameters=indent(f"{x}: pl.Ptr[{PL_DTYPES[dtype]}]," for x, dtype in dtypes.items()),
        body=indent([body]),
    )


def _imports(kind: Kind, code: str) -> str:
    """Huawei's compiler takes only a bare name for a helper, and not `module.helper`."""
    names = {x.id for x in ast.walk(parse(code)) if isinstance(x, ast.Name)}
    lines = []
    for module in (chunks, functions, integers, scalars, *kind.helpers):
        used = sorted(x for x in names if inspect.getmodule(vars(module).get(x)) is module)
        listed = ", ".join(used)
        if len(listed) > 60:
            listed = f"(\n{indent(textwrap.wrap(listed, 90))}\n)"
        lines += [f"from {module.__name__} import {listed}"] if used else []
    return "\n".join(lines)


def _formula(spec: Spec) -> str:
    """For people. A value that is used more than once is named, and one that runs long is cut."""
    uses = [name for step in spec.steps for name in step.operands]
    uses += [output.value for output in spec.outputs]
    texts, parts = {name: f"(a @ b{name[1:]})" for name in spec.product_names}, []

    def bare(name: str) -> str:
        text = texts.get(name, name)
        return text[1:-1] if text.startswith("(") else text

    for i, (function, operands) in enumerate(spec.steps):
        if function in _SYMBOLS:
            text = "(" + f" {_SYMBOLS[function]} ".join(texts.get(x, x) for x in operands) + ")"
        else:
            text = f"{function}({', '.join(map(bare, operands))})"
        texts[f"v{i}"] = text if len(text) <= _LONGEST_TERM else "..."
        if uses.count(f"v{i}") > 1:
            parts.append(f"v{i} = {bare(f'v{i}')}")
            del texts[f"v{i}"]
    return "; ".join(parts + [f"y{i} = {bare(y.value)}" for i, y in enumerate(spec.outputs)])
