"""Generates text with SmolLM2 on tile kernels, and checks the tokens against eager's.

Needs `transformers`, and downloads HuggingFaceTB/SmolLM2-135M-Instruct from Hugging Face.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is matrix multiplication done in tiles?"


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=40)

    # One graph reads the prompt. The next is for the first new token, and the third, in which the
    # cache's length is symbolic, for all later ones.
    model.forward = torch.compile(model.forward, backend="pypto", fullgraph=True)
    model.generate(**prompt, do_sample=False, max_new_tokens=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=40)

    print(tokenizer.decode(tokens[0, prompt["input_ids"].size(1) :]))
    if not torch.equal(tokens, expected):
        raise SystemExit("the tokens differ from eager's")
    print("These are eager's tokens, and nothing was compiled after the third.")


if __name__ == "__main__":
    main()
