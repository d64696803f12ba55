"""How many blocks a launch is cut into."""

from __future__ import annotations

from pypto_ops.ir.enums import CoreKind
from pypto_ops.targets.base import Target

# A CPU's threads run at uneven speeds, and one that is done takes blocks from the others.
_BLOCKS_PER_THREAD = 32


def cube_blocks(target: Target, jobs: int) -> int:
    workers = target.workers(CoreKind.CUBE)
    return min(jobs, workers * _BLOCKS_PER_THREAD if target.name == "cpu" else workers)
