"""The questions that planners ask of a policy, with the answers that suit most targets."""

from __future__ import annotations

import abc
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.tiling.elementwise import CHUNK
from pypto_ops.kernels.tiling.gemm import ceil_div
from pypto_ops.runtime.plan import Plan
from pypto_ops.targets.base import Target

MAX_GEMM_TILE = 256
MAX_ATTENTION_TILE = 128
_TIMED_RUNS = 7

Key = dict[str, int]


class GemmProblem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    vector_ops: int  # that an epilogue applies to each chunk
    trans_a: bool
    trans_b: bool
    products: int = 1  # that each tile holds side by side
    followers: tuple[tuple[int, int], ...] = ()  # the M and N of later products in the launch

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return ((self.m, self.n), *self.followers)

    @property
    def widest_tile(self) -> int:
        return MAX_GEMM_TILE // self.products

    def tiles(self, rows: int, cols: int) -> int:
        return self.batch * sum(ceil_div(m, rows) * ceil_div(n, cols) for m, n in self.shapes)


class AttentionProblem(NamedTuple):
    heads: int  # of all batches
    queries: int
    keys: int
    width: int  # of the kernel that holds the widest head
    dtype: torch.dtype
    mask_kind: int
    is_causal: bool  # or has a window


class Policy(abc.ABC):
    # The fewest elements that are worth starting another vector core for.
    min_elements_per_core = CHUNK
    # Whether the two vector cores of a block each take half of a product's rows.
    splits_products = True
    # Whether products use the `Overlap` key.
    overlaps_products = False
    # Whether it pays to move whole rows at once, at the price of larger tiles and of slices.
    prefers_long_transfers = False
    # Whether a kernel that meets a bad index can stop its launch with `pl.trap`.
    can_trap = True
    # Whether cube and vector cores can share a loop whose length they read from a tensor.
    reads_lengths = True
    # Whether kernels can call vector functions.
    has_vector_functions = True

    def __init__(self, target: Target):
        self.target = target

    def vector_blocks(self, elements: int) -> int:
        """The block count of a vector kernel that writes this many elements."""
        most = self.target.workers(CoreKind.VECTOR)
        return max(1, min(most, elements // self.min_elements_per_core))

    def cube_blocks(self, jobs: int) -> int:
        return min(jobs, self.target.workers(CoreKind.CUBE))

    def row_bands(
        self, matrices: int, rows: int, cols: int, width: int, max_height: int
    ) -> tuple[int, int]:
        """The height of a band, and the most blocks to share the bands among."""
        cores = self.vector_blocks(matrices * rows * cols)
        # The shortest bands that still give each core as few of them as can be.
        per_core = ceil_div(matrices * ceil_div(rows, max_height), cores)
        return min(max_height, ceil_div(rows, per_core * cores // matrices)), cores

    @abc.abstractmethod
    def gemm_tile(self, plan: Plan, problem: GemmProblem) -> tuple[int, int, int]:
        """An output tile's rows and columns, and how much of K to load at once."""

    def gemm_pieces(self, problem: GemmProblem, rows: int, cols: int) -> tuple[int, int]:
        """The grid of pieces into which the last wave's tiles are cut."""
        return 1, 1

    def gains_by_merging(self, merged: GemmProblem, apart: Sequence[GemmProblem]) -> bool:
        """Whether one launch is quicker than a launch for each of these products."""
        return True

    def k_parts(self, problem: GemmProblem) -> int:
        """The most parts to split one product's K into. It needs `overlaps_products`."""
        return 1

    def cores_per_row(self, rows: int, segments: int) -> int:
        """The most cores to share each of a few long rows among."""
        return 1

    def attention_key(self, problem: AttentionProblem) -> Key:
        """The `Tile`, `Split` and `Lag` of the backward kernels."""
        return {"Tile": MAX_ATTENTION_TILE if problem.width <= 128 else 64, "Split": 1, "Lag": 1}

    def forward_attention_key(self, plan: Plan, problem: AttentionProblem, key: Key) -> Key:
        """What the forward kernel changes in that key."""
        return {}

    def attention_waves(self, problem: AttentionProblem, tile: int) -> tuple[int, int]:
        """For a forward pass with a lag: its `heads_per_wave`, and the most parts of its keys."""
        return 1, 1

    def paged_parts(self, jobs: int) -> tuple[int, int]:
        """For this many jobs that decode: the most parts of one's keys, and a part's least keys."""
        return 1, 1

    def fastest_plan(
        self, plan: Plan, prepare: Callable[[int], Callable[[], object]], device: torch.device
    ) -> int | None:
        """Settles the choices that this policy left in a plan, or returns None if it cannot yet."""
        return 0

    def hardware(self, device: torch.device) -> str:
        """A name for what a tuned choice holds on."""
        return torch.get_device_module(device).get_device_name(device)

    def cost(self, run: Callable[[], object], device: torch.device) -> float:
        """What `pypto_ops.autotune` minimizes."""

        def run_to_end() -> None:
            run()
            torch.get_device_module(device).synchronize(device)

        run_to_end()  # to compile it
        return min(timeit.repeat(run_to_end, number=1, repeat=_TIMED_RUNS))
