"""What the host pays for each launch of a compiled Llama decoding step, on the `ascend` target.

Each kernel's C entry is replaced by one that does nothing, and the stand-in provides torch_npu. The
whole compiled call is timed, with Dynamo's guards and any op that is left to ATen.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import timing
import torch

from pypto_ops import standin
from pypto_ops.runtime.tally import tally

ADDS = 1000  # in one timed run
STUB = 'extern "C" int pypto_launch(unsigned, void*, const void*) { return 0; }'


def decoding_step(layers: int) -> Callable[[], Any]:
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
    )
    model = transformers.LlamaForCausalLM(config).eval().to("npu", torch.bfloat16)
    prompt = torch.ones(2, 8, dtype=torch.int64, device="npu")
    cache = transformers.StaticCache(config, max_cache_len=32)
    model(prompt, past_key_values=cache)
    compiled = torch.compile(model, backend="pypto", fullgraph=True)
    # With a static cache, `generate` passes the positions, and a mask that has all four axes.
    token, position = prompt[:, :1].clone(), prompt[:, :1] + 7
    mask = (torch.arange(32, device="npu") <= 8).repeat(2, 1, 1, 1)
    return lambda: compiled(token, mask, position, cache)


def tiny_adds() -> None:
    x, add = torch.ones(1), torch.add
    for _ in range(ADDS):
        add(x, x)


def measure(layers: int, seconds: float) -> None:
    step = decoding_step(layers)
    step()
    before = tally.launches
    step()
    launches = tally.launches - before
    times = timing.median_seconds({"step": step, "adds": tiny_adds}, seconds)
    launch, add = 1e6 * times["step"] / launches, 1e6 * times["adds"] / ADDS
    print(timing.describe_machine())
    print(f"{layers} layers: {launches} launches in {1e6 * times['step']:.0f} us")
    print(f"Each launch takes {launch:.2f} us, and a tiny torch.add {add:.2f} us")
    print(f"Ratio: {launch / add:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    standin.install()
    os.environ["PYPTO_TARGET"] = "ascend"
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        stub = Path(folder, "stub.so")
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", str(stub)]
        subprocess.run(command, input=STUB, text=True, check=True)
        with mock.patch("pypto_ops.targets.ascend.build_kernel", return_value=stub):
            measure(options.layers, options.seconds)


if __name__ == "__main__":
    main()
