"""Kernels that are not in a module's file."""

import __future__

import linecache

import pytest
import torch

import pypto_ops

HELPER = """\
from __future__ import annotations
from pypto_ops import language as lang

def value():
    return {}
"""
KERNEL = """\
@lang.jit()
def kernel(out: lang.Tensor[[1], lang.DT_FP32]):
    with lang.section_vector():
        out[0] = value()
"""


def run_cell(namespace, number, text, monkeypatch):
    """As IPython does it: a name that is no file, with its text in `linecache`."""
    name = f"<ipython-input-{number}>"
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    flags = __future__.annotations.compiler_flag
    exec(compile(text, name, "exec", flags), namespace)


def test_cells_of_a_notebook_that_are_edited_and_run_again(monkeypatch):
    namespace, out = {"__name__": "__main__"}, torch.zeros(1)
    for number, value in ((1, 5), (3, 6)):
        run_cell(namespace, number, HELPER.format(value), monkeypatch)
        run_cell(namespace, number + 1, KERNEL, monkeypatch)
        namespace["kernel"](out)
        assert out.item() == value


def test_an_error_names_the_cell(monkeypatch):
    namespace = {"__name__": "__main__"}
    run_cell(namespace, 1, HELPER.format("missing") + KERNEL, monkeypatch)
    with pytest.raises(pypto_ops.CompileError, match="<ipython-input-1>:5:12"):
        namespace["kernel"](torch.zeros(1))


def test_text_given_to_exec_has_no_source():
    with pytest.raises(pypto_ops.CompileError, match="in a file or a notebook cell"):
        exec(HELPER.format(1) + KERNEL, {})
