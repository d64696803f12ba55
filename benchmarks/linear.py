"""`linear` against eager, oneDNN and the CPU's peak, and int8 `quant_matmul` against `_int_mm`."""

from __future__ import annotations

import ctypes
import functools
import itertools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from report import DTYPES, Report, options, progress, require_match
from timing import median_seconds

from pypto_ops.targets.compiler import CSRC
from pypto_ops.targets.host import toolchain

ops = torch.ops.pypto
# (K, N): BERT-base's three layers, SmolLM2-135M's two, and a 1024-wide model's first.
LAYERS = [(768, 768), (768, 3072), (3072, 768), (576, 1536), (1536, 576), (1024, 4096)]
ROWS = [1, 7, 32, 128, 197, 512, 2048]
CUBE = 2048
Peers = dict[str, Callable[[], torch.Tensor]]


def linear_peers(dtype: torch.dtype, m: int, k: int, n: int) -> Peers:
    x, w, b = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    peers: Peers = {
        "pypto": lambda: ops.linear(x, w, b),
        "eager": lambda: torch.nn.functional.linear(x, w, b),
    }
    exact = x.double() @ w.double().T + b.double()
    require_match(f"linear at {m, k, n}", peers["pypto"](), peers["eager"](), exact)
    if has_onednn(dtype):
        peers["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, w, b, "none", [], "")
    return peers


def has_onednn(dtype: torch.dtype) -> bool:
    return {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }.get(dtype, True)


def int8_peers(m: int, k: int, n: int) -> Peers:
    a, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((m, k), (n, k)))
    b, rows, columns = w.T, torch.rand(m, 1), torch.rand(n)
    peers: Peers = {
        "pypto": lambda: ops.quant_matmul(a, b, rows, columns, None, torch.float32),
        "_int_mm": lambda: torch._int_mm(a, b) * rows * columns,
    }
    exact = a.double() @ b.double() * rows * columns
    require_match(f"quant_matmul at {m, k, n}", peers["pypto"](), peers["_int_mm"](), exact)
    return peers


@functools.cache
def peak_function() -> Callable[[int, bool], int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.cpp"), Path(folder) / "peak.so"
        flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-I", CSRC]
        flags += toolchain.feature_flags(toolchain.instruction_set())
        toolchain.host_compiler().run([*flags, source, "-o", library], timeout=120)
        function = ctypes.CDLL(str(library)).peak
    function.argtypes, function.restype = (ctypes.c_int64, ctypes.c_bool), ctypes.c_int64
    return function


def against_peak(name: str, budget: float) -> str:
    threads, rounds, dtype = torch.get_num_threads(), 20_000_000, DTYPES[name]
    in_bf16 = dtype is torch.bfloat16
    with ThreadPoolExecutor(threads) as pool:

        def peak() -> int:
            return sum(pool.map(peak_function(), [rounds] * threads, [in_bf16] * threads))

        ours = linear_peers(dtype, CUBE, CUBE, CUBE)["pypto"]
        seconds = median_seconds({"pypto": ours, "peak": peak}, budget)
        rate, most = 2e-9 * CUBE**3 / seconds["pypto"], 1e-9 * peak() / seconds["peak"]
    return f"{name}, {CUBE} cubed: {rate:.0f} GFLOP/s, {rate / most:.0%} of a peak of {most:.0f}"


def main() -> None:
    parser = options(__doc__, seconds=0.4)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, metavar="M")
    args = parser.parse_args()
    torch.manual_seed(0)
    shapes = [(m, k, n) for m, (k, n) in itertools.product(args.rows, LAYERS)]
    report = Report()
    for name in [*args.dtypes, "int8"]:
        if name == "int8":
            peers, titles = int8_peers, ["_int_mm and scaling"]
        else:
            peers = functools.partial(linear_peers, DTYPES[name])
            titles = ["eager", "oneDNN"][: 1 + has_onednn(DTYPES[name])]
        report.begin(name, titles)
        for shape in progress(shapes):
            seconds = median_seconds(peers(*shape), args.seconds)
            report.add(" x ".join(map(str, shape)), seconds, name)
        report.end()
        if name in ("fp32", "bf16"):
            report.say(against_peak(name, 10 * args.seconds))
    report.save(args.out)


if __name__ == "__main__":
    with torch.no_grad():
        main()
