"""The loss of a causal language model, through `PreTrainedModel.loss_function`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from pypto_ops.patching.classes import original_forward
from pypto_ops.patching.operands import suit
from pypto_ops.patching.report import Left


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """It makes no fp32 copy of the logits, and saves no probabilities."""
    if not suit(logits):
        options = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    args = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device), ignore_index
    if num_items_in_batch is None:
        return torch.ops.pypto.cross_entropy.default(*args)
    total = torch.ops.pypto.cross_entropy.default(*args, "sum")
    return total / torch.as_tensor(num_items_in_batch, device=total.device)


def patch_loss(model: Any) -> list[str]:
    words = original_forward(model).__code__.co_names
    if "CrossEntropyLoss" in words or "cross_entropy" in words:
        raise Left("it computes its loss itself")
    if "loss_function" not in words:
        return []
    # The property would log a warning for a model that relies on the default.
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    if getattr(model, "_loss_function", by_type) not in (ForCausalLMLoss, causal_lm_loss):
        raise Left("its loss is not that of a causal language model")
    model.loss_function = causal_lm_loss
    return ["cross_entropy"]
