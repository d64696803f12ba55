"""Kernels whose text is not in a file, or no longer is."""

import __future__

import linecache

import pytest
import torch
from support import load_module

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


FACTORY = """\
import pypto_ops.language as pl
from {helpers} import value

def own():
    return 1.0

def make():
    @pl.jit()
    def kernel(out: pl.Tensor[[1], pl.DT_FP32]):
        with pl.section_vector():
            out[0] = value() + own()
    return kernel

kernel = make()
"""


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("change", [("1.0", "50.0"), (" + ", " - "), ("import", "(")])
def test_an_edit_to_a_kernels_file_waits_for_a_reload(change, tmp_path):
    load_module(tmp_path / "unedited_helpers.py", HELPER.format(5))
    module = load_module(tmp_path / "edited.py", FACTORY.format(helpers="unedited_helpers"))
    edit(tmp_path / "edited.py", *change)
    for kernel in (module.kernel, module.make()):
        kernel(out := torch.zeros(1))
        assert out.item() == 6


def test_an_edit_to_a_file_that_has_not_been_read_is_named(tmp_path):
    path, out = tmp_path / "edited_helpers.py", torch.zeros(1)
    load_module(path, HELPER.format("pl.get_block_num()") + "pl = lang\n")
    module = load_module(tmp_path / "unedited.py", FACTORY.format(helpers="edited_helpers"))
    edit(path, "num", "idx")
    with pytest.raises(pypto_ops.CompileError, match=r"edited_helpers\.py has changed since value"):
        module.kernel(out)
    module.value = load_module(path, HELPER.format(5)).value
    module.kernel(out)
    assert out.item() == 6
