"""Compiles pretrained transformers with the pypto backend, and checks results and what ran.

    python examples/pretrained.py [distilbert distilgpt2 smollm2 t5 vit] [--attention eager]
    pypto-ops run --target cpu examples/pretrained.py --device npu    # on the stand-in

Needs `transformers`, and downloads the models from Hugging Face: about 1.4 GB for all five.
"""

import argparse
import copy
from typing import Any

import torch
import transformers

MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased", transformers.AutoModel),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "t5": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
}
SENTENCES = [
    "A tile kernel moves blocks of a matrix through small, fast memories.",
    "The same source runs on a CPU.",
]
ATEN_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
ATTENTIONS = ("scaled_dot_product", "npu_fusion_attention")


def example_inputs(name: str) -> dict[str, torch.Tensor]:
    if name == "vit":
        return {"pixel_values": torch.randn(1, 3, 224, 224).bfloat16()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0], padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return inputs | {"decoder_input_ids": tokens["input_ids"][:, :8]} if name == "t5" else inputs


def run(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    cast = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    return model(**{key: x.to(model.device) for key, x in cast.items()})[0].cpu()


@torch.no_grad()
def check(name: str, dtype: torch.dtype, attention: str, device: str) -> bool:
    path, kind = MODELS[name]
    model = kind.from_pretrained(path, dtype=dtype, attn_implementation=attention).eval()
    inputs = example_inputs(name)
    exact = run(copy.deepcopy(model).double(), inputs)
    model.to(device)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="pypto", fullgraph=True)
    run(compiled, inputs)
    with torch.profiler.profile() as profile:
        ours = run(compiled, inputs)
    calls = {event.key: event.count for event in profile.key_averages()}
    left = [op for op in calls if op in ATEN_PRODUCTS or any(x in op for x in ATTENTIONS)]

    our_error, eager_error = ((x - exact).norm() / exact.norm() for x in (ours, run(model, inputs)))
    print(
        f"{name}, {dtype}: error against fp64 is {our_error:.2e}, and eager's {eager_error:.2e}. "
        f"{sum(n for op, n in calls.items() if 'fused' in op)} generated kernels and "
        f"{calls.get('pypto::_attention_forward', 0)} attentions ran. "
        f"ATen's products and attention: {left or 'none'}"
    )
    return bool(our_error <= 2 * eager_error) and not left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(unknown)}")
    torch.manual_seed(0)
    dtypes = (torch.float32, torch.bfloat16)
    passed = [
        check(name, dtype, args.attention, args.device) for name in args.models for dtype in dtypes
    ]
    if not all(passed):
        raise SystemExit("a model does not match eager, or left a product to ATen")


if __name__ == "__main__":
    main()
