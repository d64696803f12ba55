"""A launch runs what Python would run now, or names what has changed."""

import pytest
import torch
from support import load_module

import pypto_ops
import pypto_ops.language as pl

MODULE = """\
import collections, dataclasses, functools, types
import numpy, torch
import pypto_ops.language as pl

FACTOR, ZERO = 2.0, 0.0
TABLE = {{"rows": [[2.0]]}}
ARRAY, TENSOR = numpy.array([2.0]), torch.tensor([2.0])
space = types.SimpleNamespace(inner=types.SimpleNamespace(factor=2.0))
settings = types.ModuleType("settings")
settings.FACTOR = 2.0

model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Module())
model[1].child, model[1].child.factor = torch.nn.ReLU(), 2.0
model[1].register_buffer("scale", torch.tensor(2.0))
chain = collections.ChainMap({{}}, {{"factor": 2.0}})
user_dict = collections.UserDict(factor=2.0)

class Config:
    shared, _hidden = 2.0, 2.0
    @property
    def hidden(self):
        return self._hidden
    def __call__(self):
        return FACTOR

@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 2.0

config, slotted = Config(), Slotted()

def helper():
    return FACTOR

def with_default(factor=2.0):
    return factor

def run_as_python():
    for _ in range(1):
        return FACTOR

def make_pair(factor):
    def change():
        nonlocal factor
        factor = 3.0
    def get():
        return factor
    return get, change

get, change = make_pair(2.0)
partial = functools.partial(helper)

@pl.simt.function(max_threads=1)
def in_a_thread(out):
    out[0] = FACTOR

@pl.jit()
def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
    with pl.section_vector():
        {statement}
"""
# What the kernel reads, and what changes it from 2 to 3.
CHANGES = {
    "FACTOR": "FACTOR = 3.0",
    "helper()": "FACTOR = 3.0",
    "helper() + 0": "helper = functools.partial(float, 3)",
    "helper() * 1": "helper.__code__ = (lambda: 3.0).__code__",
    "run_as_python()": "FACTOR = 3.0",
    "partial()": "FACTOR = 3.0",
    "config()": "FACTOR = 3.0",
    "sum(FACTOR for _ in [0])": "FACTOR = 3.0",
    "with_default()": "with_default.__defaults__ = (3.0,)",
    "get()": "change()",
    "TABLE['rows'][-1][0]": "TABLE['rows'][0][0] = 3.0",
    "TABLE['rows'][-1][-1]": "TABLE['rows'].append([3.0])",
    "float(ARRAY[0])": "ARRAY[0] = 3",
    "ARRAY.shape[0] + 1.0": "ARRAY = numpy.ones(2)",
    "model[1].child.factor": "model[1].child.factor = 3.0",
    "model[1].scale.item()": "model[1].scale += 1",
    "chain['factor']": "chain['factor'] = 3.0",
    "user_dict['factor']": "user_dict['factor'] = 3.0",
    "getattr(space.inner, 'FACTOR'.lower())": "space.inner.factor = 3.0",
    "TENSOR.item()": "TENSOR.data.add_(1)",
    "space.inner.factor": "space.inner.factor = 3.0",
    "settings.FACTOR": "settings.FACTOR = 3.0",
    "getattr(settings, 'LATER', 2.0)": "settings.LATER = 3.0",
    "Config.shared": "Config.shared = 3.0",
    "config.shared": "config.shared = 3.0",
    "config.hidden": "Config._hidden = 3.0",
    "slotted.factor": "slotted.factor = 3.0",
    "abs(2.0)": "abs = functools.partial(max, 3.0)",
    "len(str(ZERO)) - 1.0": "ZERO = -0.0",
}


def result_of(kernel):
    kernel(out := torch.zeros(1))
    return out.item()


@pytest.mark.parametrize("expression", CHANGES)
def test_a_change_after_the_first_launch(expression, tmp_path):
    text = MODULE.format(statement=f"out[0] = {expression}")
    module = load_module(tmp_path / "changing.py", text)
    assert result_of(module.kernel) == 2
    exec(CHANGES[expression], vars(module))
    assert result_of(module.kernel) == 3


def test_a_global_of_a_simt_function(tmp_path):
    module = load_module(tmp_path / "changing.py", MODULE.format(statement="in_a_thread[1](out)"))
    assert result_of(module.kernel) == 2
    module.FACTOR = 3.0
    assert result_of(module.kernel) == 3


def test_what_changes_nothing_costs_no_translation(tmp_path, monkeypatch):
    text = MODULE.format(
        statement="out[0] = helper() + TABLE['rows'][0][0] + config.hidden * ARRAY.size"
    )
    module = load_module(tmp_path / "changing.py", text)
    assert result_of(module.kernel) == 6
    monkeypatch.delattr("pypto_ops.runtime.kernel.translate")
    exec(
        "FACTOR = float(2); ZERO = 1; new = 1; ARRAY += 1; TABLE['rows'][0][0] = float(2)",
        vars(module),
    )
    assert result_of(module.kernel) == 6


@pytest.mark.parametrize("is_launched_first", [False, True])
def test_a_variable_around_the_kernel_that_changes(is_launched_first):
    factor = 2.0

    @pl.jit()
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        with pl.section_vector():
            out[0] = factor

    if is_launched_first:
        assert result_of(kernel) == 2
    factor = 3.0
    for _ in range(2):
        with pytest.raises(pypto_ops.CompileError, match="factor has changed since kernel was"):
            result_of(kernel)
    factor = 2.0
    assert result_of(kernel) == 2


def test_what_a_helper_changes_itself_costs_no_translation(tmp_path):
    text = MODULE.format(statement="out[0] = noting()")
    text += "calls = []\ndef noting():\n    calls.append(1)\n    return 2.0\n"
    module = load_module(tmp_path / "changing.py", text)
    result_of(module.kernel)
    count = len(module.calls)
    assert result_of(module.kernel) == 2 and len(module.calls) == count > 0
