"""`import torch_npu` for the stand-in."""

from __future__ import annotations

from typing import Any, NoReturn

from pypto_ops.standin import npu as npu


def npu_fusion_attention(*args: Any, **kwargs: Any) -> NoReturn:
    """`transformers` imports this name wherever it finds torch_npu."""
    raise NotImplementedError("the stand-in has no npu_fusion_attention")
