"""Real models' architectures with random weights, and their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

TOKENS = 128
NAMES = ["distilbert", "vit", "smollm2-prefill", "smollm2-decode"]
ENCODERS = {
    "minilm": hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    "distilbert": hf.DistilBertConfig(),
    "bert-base": hf.BertConfig(),
}
MAX_POSITIONS = 512


@dataclass
class Workload:
    model: Any
    inputs: Callable[[torch.dtype], dict[str, Any]]

    def run(self, model: Any) -> Tensor:
        """`model` is this one, compiled or in another dtype."""
        return model(**self.inputs(model.dtype))[0]


def load(name: str, dtype: torch.dtype) -> Workload:
    torch.manual_seed(0)
    tokens = torch.randint(0, 30000, (1, TOKENS))
    if name == "distilbert":
        model = hf.AutoModel.from_config(hf.DistilBertConfig(), dtype=dtype)
        return Workload(model.eval(), lambda _: {"input_ids": tokens})
    if name == "vit":
        image = torch.randn(1, 3, 224, 224).to(dtype)
        model = hf.AutoModel.from_config(hf.ViTConfig(), dtype=dtype)
        return Workload(model.eval(), lambda dtype: {"pixel_values": image.to(dtype)})
    config = hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if name == "smollm2-prefill":
        return Workload(model, lambda _: {"input_ids": tokens, "use_cache": False})

    past = torch.randn(config.num_hidden_layers, 2, 1, 3, TOKENS, 64).to(dtype)
    layers = [(keys.clone(), values.clone()) for keys, values in past]
    caches: dict[torch.dtype, Any] = {}

    def one_more_token(dtype: torch.dtype) -> dict[str, Any]:
        if dtype not in caches:
            caches[dtype] = hf.DynamicCache([(k.to(dtype), v.to(dtype)) for k, v in layers])
        for layer, (keys, values) in zip(caches[dtype].layers, layers, strict=True):
            layer.keys, layer.values = keys.to(dtype), values.to(dtype)
        return {"input_ids": tokens[:, :1], "past_key_values": caches[dtype]}

    return Workload(model, one_more_token)


def encoder(name: str, batch: int, tokens: int) -> Workload:
    """In fp32, with the mask that a tokenizer gives. Each sequence but the first is padded."""
    torch.manual_seed(0)
    lengths = torch.randint((tokens + 1) // 2, tokens + 1, (batch, 1))
    lengths[0] = tokens
    inputs = {
        "input_ids": torch.randint(0, 30000, (batch, tokens)),
        "attention_mask": (torch.arange(tokens) < lengths).long(),
    }
    return Workload(hf.AutoModel.from_config(ENCODERS[name]).eval(), lambda _: inputs)


def small_gpt(dtype: torch.dtype) -> Workload:
    """Four layers of 384, on four sequences. Its first output is the loss."""
    torch.manual_seed(0)
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    sizes = {"vocab_size": 4096, "n_embd": 384, "n_layer": 4, "n_head": 6}
    config = hf.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0, use_cache=False)
    tokens = torch.randint(0, 4096, (4, 256))
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return Workload(model, lambda _: {"input_ids": tokens, "labels": tokens})
