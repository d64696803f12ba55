"""The kinds of work that a trace counts for each call of a vector function."""

from __future__ import annotations

from pypto_ops.ir.nodes import For, Instruction, Stmt

KINDS = ("loads", "stores", "plain", "slow", "gathers", "masks", "barriers", "loops")
_SLOW = ("div", "exp", "exp_sub", "widening_exp_sub", "ln", "sqrt")
_BY_NAME = {
    **dict.fromkeys(("new_unaligned", "create_addr_reg", "clear_spr")),
    **dict.fromkeys(("gather", "scatter"), "gathers"),
    "update_mask": "masks",
    "mem_bar": "barriers",
}


def is_load(instruction: Instruction) -> bool:
    return instruction.name.startswith(("load", "gather", "prime"))


def kind_of_work(statement: Stmt) -> str | None:
    if not isinstance(statement, Instruction):
        return "loops" if isinstance(statement, For) else None
    if statement.name in _BY_NAME:
        return _BY_NAME[statement.name]
    if statement.place is not None:
        return "loads" if is_load(statement) else "stores"
    return "slow" if statement.options.get("function", statement.name) in _SLOW else "plain"
