"""What `npu.py` times: the pieces of a Llama-like layer, each with its torch_npu baselines."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_SIZE = 128
EPS = 1e-6
Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    """All the functions take `args`. `reference` is plain PyTorch, and is run in fp32."""

    name: str
    args: tuple[Tensor, ...]
    ours: Function
    reference: Function
    baselines: dict[str, Function]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def feed_forward(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = rms_norm(x, weight)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def cases(dtype: torch.dtype, tokens: int, heads: int) -> Iterator[Case]:
    import torch_npu

    def randn(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to("npu", dtype)

    def eager(name: str, args: tuple[Tensor, ...], ours: Function, plain: Function) -> Case:
        return Case(name, args, ours, plain, {"eager": plain})

    ops, width = torch.ops.pypto, heads * HEAD_SIZE
    x, y, row = randn(tokens, width), randn(tokens, width), randn(width)
    matrix = randn(width, width, scale=width**-0.5)

    yield eager("add", (x, y), ops.add, torch.add)
    yield eager("matmul", (x, matrix), ops.matmul, torch.matmul)
    yield Case(
        "linear",
        (x, matrix, row),
        ops.linear,
        F.linear,
        {"F.linear": F.linear, "addmm": lambda x, w, b: torch.addmm(b, x, w.T)},
    )
    yield eager(
        "linear, SiLU and residual",
        (x, matrix, row, y),
        lambda x, w, b, y: ops.linear(x, w, b, "silu", y),
        lambda x, w, b, y: F.silu(F.linear(x, w, b)) + y,
    )
    yield eager("softmax", (x,), ops.softmax, lambda x: x.softmax(-1))
    yield eager(
        "layer_norm", (x, row, row), ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)
    )
    yield Case(
        "rms_norm",
        (x, row),
        ops.rms_norm,
        rms_norm,
        {"npu_rms_norm": lambda x, w: torch_npu.npu_rms_norm(x, w, EPS)[0]},
    )
    yield Case(
        "add_rms_norm",
        (x, y, row),
        lambda x, y, w: ops.add_rms_norm(x, y, w)[0],
        lambda x, y, w: rms_norm(x + y, w),
        {"npu_add_rms_norm": lambda x, y, w: torch_npu.npu_add_rms_norm(x, y, w, EPS)[0]},
    )
    # The baseline takes both halves in one tensor, which is joined outside the timing.
    yield Case(
        "swiglu",
        (x, y, torch.cat([x, y], -1)),
        lambda gate, up, both: ops.swiglu(gate, up),
        lambda gate, up, both: F.silu(gate) * up,
        {"npu_swiglu": lambda gate, up, both: torch_npu.npu_swiglu(both, -1)},
    )

    q, k, v = (randn(1, heads, tokens, HEAD_SIZE) for _ in range(3))
    tables = randn(1, 1, tokens, HEAD_SIZE), randn(1, 1, tokens, HEAD_SIZE)
    yield Case("rope", (q, *tables), ops.rope, rope, {"npu_rotary_mul": torch_npu.npu_rotary_mul})
    layout = {"input_layout": "BNSD", "scale": HEAD_SIZE**-0.5}
    yield Case(
        "attention",
        (q, k, v),
        ops.attention,
        lambda q, k, v: (q @ k.mT * HEAD_SIZE**-0.5).softmax(-1) @ v,
        {
            "SDPA": F.scaled_dot_product_attention,
            "npu_fusion_attention": lambda *qkv: torch_npu.npu_fusion_attention(
                *qkv, head_num=heads, **layout
            )[0],
            "npu_fused_infer_attention_score": lambda *qkv: (
                torch_npu.npu_fused_infer_attention_score(*qkv, num_heads=heads, **layout)[0]
            ),
        },
    )

    a, b = (torch.randint(-128, 128, m.shape, dtype=torch.int8).to("npu") for m in (x, matrix))
    scales = (torch.rand(count).to("npu") / 128 for count in (tokens, width))
    yield Case(
        "quant_matmul",
        (a, b, *scales),
        lambda *args: ops.quant_matmul(*args, None, dtype),
        lambda a, b, per_row, per_column: a.float() @ b.float() * per_row[:, None] * per_column,
        {
            "npu_quant_matmul": lambda a, b, per_row, per_column: torch_npu.npu_quant_matmul(
                a, b, per_column, pertoken_scale=per_row, output_dtype=dtype
            )
        },
    )

    gate, up = (randn(3 * width, width, scale=width**-0.5) for _ in range(2))
    down = randn(width, 3 * width, scale=(3 * width) ** -0.5)
    compiled = torch.compile(feed_forward, backend="pypto", dynamic=False)
    yield eager("compiled feed-forward block", (x, row, gate, up, down), compiled, feed_forward)
