"""The kinds of work that a trace counts for each call of a vector function."""

from __future__ import annotations

from pypto_ops.ir.nodes import Instruction

KINDS = ("loads", "stores", "plain", "slow")
_SLOW = ("div", "exp", "exp_sub", "widening_exp_sub", "ln", "sqrt")
_FREE = ("new_unaligned", "create_addr_reg", "mem_bar", "clear_spr")


def is_load(instruction: Instruction) -> bool:
    return instruction.name.startswith(("load", "gather", "prime"))


def kind_of_work(instruction: Instruction) -> str | None:
    if instruction.place is not None:
        return "loads" if is_load(instruction) else "stores"
    if instruction.name in _FREE:
        return None
    return "slow" if instruction.options.get("function", instruction.name) in _SLOW else "plain"
