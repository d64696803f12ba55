"""What the planners return."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Part(NamedTuple):
    """One launch's work. A call has several if its strides need more axes than a kernel has."""

    block_dim: int
    key: dict[str, int]  # the fields of the tiling key that the planner chooses
    inputs: list[Tensor]
    outputs: list[Tensor]
    tiling: Any  # the TilingData
