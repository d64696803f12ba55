"""What the host pays for each launch of a compiled Llama decoding step, on the `ascend` target.

Each kernel's C entry is replaced by one that does nothing, and the stand-in provides torch_npu. The
whole compiled call is timed, and so is the backend's part of it, which lacks Dynamo's guards. Both
include the stand-in's allocations and any op that is left to ATen, which are slow Python here.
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
from pypto_ops.inductor.backend import compile_graph
from pypto_ops.runtime.tally import tally

ADDS = 1000  # in one timed run
STUB = 'extern "C" int pypto_launch(unsigned, void*, const void*) { return 0; }'


def decoding_step(layers: int, backend: Any) -> Callable[[], Any]:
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
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    # With a static cache, `generate` passes the positions, and a mask that has all four axes.
    token, position = prompt[:, :1].clone(), prompt[:, :1] + 7
    mask = (torch.arange(32, device="npu") <= 8).repeat(2, 1, 1, 1)
    return lambda: compiled(token, mask, position, cache)


def tiny_adds() -> None:
    x, add = torch.ones(1), torch.add
    for _ in range(ADDS):
        add(x, x)


def measure(layers: int, seconds: float) -> None:
    peers: dict[str, Callable[[], Any]] = {"add": tiny_adds}

    def backend(module: Any, inputs: Any) -> Any:
        compiled = compile_graph(module, inputs)
        peers["The backend's part"] = lambda: compiled(*inputs)
        return compiled

    step = peers["The whole call"] = decoding_step(layers, backend)
    step()
    before = tally.launches
    step()
    launches = tally.launches - before
    times = timing.median_seconds(peers, seconds)
    add = 1e6 * times.pop("add") / ADDS
    print(timing.describe_machine())
    print(f"{layers} layers make {launches} launches. A tiny torch.add takes {add:.2f} us.")
    for name, time in times.items():
        each = 1e6 * time / launches
        print(f"{name}: {each:.2f} us for each launch, or {each / add:.1f} times the add")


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
