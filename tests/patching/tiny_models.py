"""Small transformers models with random weights, and what the tests of `patch` do with them."""

import re

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

SIZES = {
    "vocab_size": 97,
    "hidden_size": 72,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
EXPERTS = {"moe_intermediate_size": 72, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MLA = {"q_lora_rank": 72, "kv_lora_rank": 72, "num_key_value_heads": 4, "head_dim": 24}
MLA |= {"qk_rope_head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 24}
ROUTING = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
OPTIONS = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 6},
    "gemma3_text": WINDOWS,
    "deepseek_v3": EXPERTS | MLA | ROUTING,
    "deepseek_v32": EXPERTS | MLA | ROUTING,  # whose masks depend on the attention's name
    "gpt_oss": WINDOWS | {"num_local_experts": 6, "num_experts_per_tok": 2},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 6},
    "phi3": {"head_dim": 18},
    "phi": {"head_dim": 18, "partial_rotary_factor": 0.45},
    "cohere": {},
    "glm4": {},
    "olmo2": {},
    "granite": {},
    "starcoder2": {},
    "gpt_neox": {"head_dim": 18, "partial_rotary_factor": 0.45},
    "gpt2": {},
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 72},
}


def tiny(name, attention=None, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | OPTIONS[name] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for vector in (x for x in model.parameters() if x.dim() == 1):
        vector.data += 0.2 * torch.randn_like(vector)  # or a norm's weight would not show
    return model.eval()


def left_padded(device="cpu"):
    mask = (torch.arange(11) >= torch.tensor([[0], [4], [9]])).long()
    tokens = torch.randint(2, 97, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def greedy_tokens(model, **options):
    inputs = left_padded(model.device)
    return model.generate(**inputs, do_sample=False, max_new_tokens=6, **options).cpu()


def loss_and_gradients(model):
    inputs = left_padded(model.device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    model.zero_grad()
    loss = model(**inputs, labels=labels, use_cache=False).loss
    loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach()} | grads


def assert_close(ours, theirs):
    """In fp32, where a wrong formula is far outside the rounding."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        error = (ours[name].cpu() - expected).norm()
        assert error <= 1e-4 * expected.norm() + 1e-6, (name, error, expected.norm())


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name().partition(".")[0])
        return op(*args, **(kwargs or {}))

    @property
    def aten_products(self):
        pattern = "aten::.*(mm$|matmul|linear|attention|log_softmax)"
        return {name for name in self.names if re.match(pattern, name)}
