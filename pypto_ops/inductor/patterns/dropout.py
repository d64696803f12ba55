"""Decides whether attention's kernel may do a graph's dropout.

The kernel draws otherwise than eager. So does torch_npu's fused attention, so on an NPU a seed's
choices already depend on which op runs. Elsewhere the backend promises eager's random numbers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from pypto_ops.inductor.graph.nodes import Unfusable, specialized, value_of
from pypto_ops.kernels.attention.dropout import RANGE
from pypto_ops.planning.attention import Scoring

DEVICES = ("npu",)


def probability(given: Any, device: torch.device) -> float:
    """What the kernel is to drop. Raises if it must not."""
    if given is None or guard_or_false(value_of(given) == 0):
        return 0.0
    if device.type not in DEVICES:
        raise Unfusable("the kernel's dropout would not drop what eager's does")
    if not 0 < (share := specialized(given)) <= 1:
        raise Unfusable(f"its dropout has a probability of {share}")
    return float(share)


def draw_seed(device: torch.device) -> Tensor:
    """The seed comes from the device's generator, which is the one that eager's dropout uses."""
    return torch.randint(RANGE**2, (), device=device)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: Any, dropout_p: float
) -> Tensor:
    """SDPA with dropout, for a graph to call."""
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) for x in (q, k, v))
        mask = None if mask is None else mask.to(dtype)
    scoring = Scoring(is_causal, scale, dropout_p=dropout_p, seed=draw_seed(q.device))
    return torch.ops.pypto._general_attention_forward(q, k, v, mask, *scoring)[0]
