"""`vf`: the ops on registers, which run inside a vector function."""

from __future__ import annotations

from pypto_ops.ir.vf import arithmetic, casts, lanes, masks, memory
from pypto_ops.ir.vf.table import VF_OPS, VfOp

__all__ = ["arithmetic", "casts", "lanes", "masks", "memory", "vf"]


class Namespace:
    """Every op of the table, as an attribute."""

    def __getattr__(self, name: str) -> VfOp:
        if name not in VF_OPS:
            raise AttributeError(f"vf has no op {name}")
        return VF_OPS[name]

    def __dir__(self) -> list[str]:
        return list(VF_OPS)


vf = Namespace()
