"""How many cycles an op takes on an Ascend 950PR. docs/profiling.md says where each figure is from.

These are estimates. None has been compared with a device.
"""

from __future__ import annotations

from collections import defaultdict

from pypto_ops.ir.enums import CoreKind, PipeType
from pypto_ops.ir.nodes import Op
from pypto_ops.ir.ops.memory import runs_in_thread
from pypto_ops.ir.trace import READ, Access, Trace

CYCLES_PER_MICROSECOND = 1650
CORES = {CoreKind.CUBE: 28, CoreKind.VECTOR: 56}

HBM_BYTES_PER_CYCLE = 1.4e6 / CYCLES_PER_MICROSECOND  # 1.4 TB/s, shared by all cores
L2_BYTES_PER_CYCLE = 100  # for each core
L2_CAPACITY = 128 << 20
ON_CHIP_BYTES_PER_CYCLE = {
    PipeType.MTE1: 256,
    PipeType.MTE2: 256,
    PipeType.FIX: 128,
    PipeType.MTE3: 128,
}
TRANSFER_START = 100
MOVE_START = 20

# Multiply-adds per cycle, by the size of an operand's elements.
CUBE_RATES = {1: 8192, 2: 4096, 4: 1024}
MATMUL_START = 20

REGISTER_BYTES = 256
VECTOR_START = 87
SLOW_VECTOR_OPS = (
    "exp",
    "log",
    "sqrt",
    "rsqrt",
    "recip",
    "div",
    "row_expand_div",
    "col_expand_div",
)
SLOW_VECTOR_FACTOR = 1.8
INDEXED_FACTOR = 8
SCALAR_ACCESS = 20
THREAD_ACCESS = 1 / 8


class Costs:
    def __init__(self, trace: Trace):
        self._trace = trace
        kernel = trace.legend.kernel
        self.concurrent_blocks = min(trace.block_dim, CORES[kernel.programs[0].core])
        self._cycles_per_byte = self._global_memory_rates()

    def _global_memory_rates(self) -> dict[int, float]:
        """Each argument's bandwidth. A byte comes from HBM once, and then from L2 if it fits."""
        by_argument: dict[int, list[Access]] = defaultdict(list)
        for access in self._trace.accesses:
            if access.argument >= 0:
                by_argument[access.argument].append(access)
        moved = {key: sum(x.size for x in accesses) for key, accesses in by_argument.items()}
        distinct = {
            key: min(moved[key], max(x.end for x in accesses) - min(x.begin for x in accesses))
            for key, accesses in by_argument.items()
        }
        resident = min(1.0, L2_CAPACITY / max(sum(distinct.values()), 1))
        hit_cost = 1 / L2_BYTES_PER_CYCLE
        miss_cost = max(hit_cost, self.concurrent_blocks / HBM_BYTES_PER_CYCLE)
        hits = {key: resident * (1 - distinct[key] / moved[key]) for key in moved}
        return {key: hit * hit_cost + (1 - hit) * miss_cost for key, hit in hits.items()}

    def cycles(self, event: int) -> float:
        call, operands = self._trace.ops[event], self._trace.operands[event]
        if not operands:
            return 0
        if call.pipe is PipeType.S:
            return SCALAR_ACCESS
        if runs_in_thread(call):
            return THREAD_ACCESS
        if call.pipe is PipeType.M:
            return MATMUL_START + _matmul_cycles(*operands[:2])
        if call.pipe is PipeType.V:
            return VECTOR_START + _vector_cycles(call, operands)
        if windows := [x for x in operands if x.argument >= 0]:
            return TRANSFER_START + sum(x.size * self._cycles_per_byte[x.argument] for x in windows)
        size = sum(x.size for x in operands if x.use == READ or call.pipe is PipeType.MTE2)
        return MOVE_START + size / ON_CHIP_BYTES_PER_CYCLE[call.pipe]


def _vector_cycles(call: Op, operands: list[Access]) -> float:
    if call.definition.name in ("gather", "gatherb"):
        operands = operands[-1:]  # of the source, only the selected elements are read
    registers = max(x.lines * -(-x.length * x.element_bytes // REGISTER_BYTES) for x in operands)
    if call.definition.family == "indexed":
        return registers * INDEXED_FACTOR
    return registers * (SLOW_VECTOR_FACTOR if call.definition.name in SLOW_VECTOR_OPS else 1)


def _matmul_cycles(left: Access, right: Access) -> float:
    """The cube works on whole fractals."""
    m, n = (-(-x.lines // 16) * 16 for x in (left, right))
    k = left.panels * 32 // left.element_bytes
    return m * n * k / CUBE_RATES[left.element_bytes]
