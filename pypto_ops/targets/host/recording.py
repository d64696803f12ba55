"""Decides whether a kernel's launches can be recorded, as `csrc/host/base/step.h` describes."""

from __future__ import annotations

from pypto_ops.ir import nodes as n

# These ops touch no data, or touch it only inside the engine's `run_step`.
_FAMILIES = {
    *("describe", "flag", "mutex", "barrier", "cross_core"),
    *("unary", "binary", "fill", "cast", "compare", "select", "expand"),
}
_NAMES = {
    *("load", "store", "move", "insert", "matmul", "matmul_acc", "fill_index", "transpose"),
    *("row_sum", "row_max", "row_min", "col_sum", "col_max", "col_min"),
}


def is_recordable(kernel: n.Kernel) -> bool:
    return all(_can_record(x) for program in kernel.programs for x in n.walk(program.body))


def _can_record(statement: n.Stmt) -> bool:
    if isinstance(statement, n.Threads | n.VectorCall):
        return False
    if not isinstance(statement, n.Op):
        return True
    return statement.definition.family in _FAMILIES or statement.definition.name in _NAMES
