"""Compares the backend with eager on random graphs. From `tests/`, for seeds 0 to 499:

python -m inductor.differential 0 500                    # on the CPU, beside Inductor
pypto-ops run -m inductor.differential 0 500             # on the stand-in npu

Seeds from 100000 on have the views, caches, losses and shared inputs of a model's layers.
"""

import argparse
import gc
import itertools
import sys
import warnings
from typing import Any, NamedTuple

import torch
from inductor.random_graphs import LEAVES, from_seed, lay_out
from torch._dynamo.exc import TorchRuntimeError
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

POOLED_DRAWS = 24


class Difference(AssertionError):
    pass


class Untraceable(Exception):
    """Dynamo fails on the graph with any backend, and before it calls one."""


class Outcome(NamedTuple):
    tensors: dict[str, Any]  # results, arguments as they are left, and derivatives
    strides: Any
    aliases: Any


def run(graph, function, values, device, is_exact=False):
    leaves, args = [], []
    for name, x in zip(graph.names, values, strict=True):
        if isinstance(x, torch.Tensor):
            x = x.double() if is_exact and x.is_floating_point() else x.to(device, copy=True)
            if graph.derivative in ("backward", "second") and name in LEAVES:
                leaves.append(x.requires_grad_())
            x = lay_out(x, graph.layouts.get(name)) if isinstance(x, torch.Tensor) else x
        args.append(x)

    derivatives = []
    with torch.autocast(device, torch.bfloat16, enabled=graph.autocast and not is_exact):
        if graph.derivative == "tangent outside":
            with forward_ad.dual_level():
                duals = function(forward_ad.make_dual(args[0], _pattern(args[0])), *args[1:])
                derivatives = [forward_ad.unpack_dual(x).tangent for x in duals]
                results = [forward_ad.unpack_dual(x).primal for x in duals]
        else:
            results = function(*args)
    if leaves:
        derivatives = _gradients(results, leaves, create_graph=graph.derivative == "second")
    if leaves and graph.derivative == "second":
        derivatives += _gradients(derivatives, leaves)

    seen = [x for x in (*results, *args) if isinstance(x, torch.Tensor)]
    groups = {"result": results, "argument": args, "derivative": derivatives}
    return Outcome(
        {
            f"{group} {i}": x.detach().cpu()
            for group, members in groups.items()
            for i, x in enumerate(members)
            if isinstance(x, torch.Tensor)
        },
        [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in seen],
        [torch._C._is_alias_of(x, y) for x, y in itertools.combinations(seen, 2)],
    )


def _pattern(like):
    return (torch.arange(like.numel()) % 7 - 3.0).view(like.shape).to(like)


def _gradients(results, leaves, **options):
    """Of the leaves, with zeros for those that the results do not depend on."""
    results = [x for x in results if x.requires_grad]
    grads = [_pattern(x) for x in results]
    if not results:
        return [torch.zeros_like(x) for x in leaves]
    return list(torch.autograd.grad(results, leaves, grads, materialize_grads=True, **options))


def _attempt(*args):
    try:
        return run(*args)
    except Exception as error:
        return error


def _kinds(tensor, name):
    """0 if finite, and otherwise which of NaN and the infinities.

    In a derivative those count as one, as eager's own fused and separate ops disagree on them.
    """
    if name.startswith("derivative"):
        return ~tensor.isfinite()
    return tensor.isnan() + 2 * tensor.isposinf() + 3 * tensor.isneginf()


def compare(graph, compiled, values, device):
    """Checks all but rounding. Returns for each tensor our error, eager's and the last place."""
    eager, ours = (_attempt(graph, f, values, device) for f in (graph.function(), compiled))
    if isinstance(eager, Exception) and isinstance(ours, Exception):
        return {}
    if isinstance(eager, Exception):
        raise Difference(f"only eager raises: {eager!r}")
    if isinstance(ours, Exception):
        if "its inputs were changed in place" in str(ours) and graph.writes_in_place:
            return {}  # a stated limit of second derivatives
        # From torch 2.14 on, Dynamo itself refuses an input that has a tangent.
        if isinstance(ours, TorchRuntimeError) or "wrap a dual tensor" in str(ours):
            traced = torch.compile(graph.function(), backend="eager", fullgraph=True)
            if isinstance(_attempt(graph, traced, values, "cpu"), type(ours)):
                raise Untraceable
        raise Difference(f"only the backend raises: {ours!r}") from ours
    for field in ("strides", "aliases"):
        if getattr(ours, field) != getattr(eager, field):
            raise Difference(f"{field}: {getattr(ours, field)}, not {getattr(eager, field)}")
    if ours.tensors.keys() != eager.tensors.keys():
        raise Difference(f"it gives {list(ours.tensors)}, not {list(eager.tensors)}")

    # This kernel has every derivative. Autocast saves a cast, which a later write does not reach.
    with sdpa_kernel(SDPBackend.MATH), saved_tensors_hooks(torch.clone, lambda x: x):
        exact, errors = run(graph, graph.function(torch.float64), values, "cpu", True), {}
    for name, x in ours.tensors.items():
        y, z = eager.tensors[name], exact.tensors[name]
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise Difference(f"{name} is {x.dtype} {x.shape}, not {y.dtype} {y.shape}")
        if not x.is_floating_point() and not torch.equal(x, y):
            raise Difference(f"{name} has {x[x != y][0]} for {y[x != y][0]}")
        x, y, z = x.double(), y.double(), z.double()
        # Where eager's own rounding made a NaN or an infinity, fp64's answer is as good.
        found, *accepted = (_kinds(tensor, name) for tensor in (x, y, z))
        if (wrong := (found != accepted[0]) & (found != accepted[1])).any():
            raise Difference(f"{name} has {x[wrong][0]} for {y[wrong][0]}, {wrong.sum()} times")
        finite = x.isfinite() & y.isfinite() & z.isfinite()
        last_place = z[finite] * _eps(graph)
        parts = (x - z)[finite], (y - z)[finite], last_place
        errors[name] = torch.stack([part.square().sum() for part in parts])
    return errors


def _eps(graph):
    return torch.finfo(torch.bfloat16 if graph.autocast else graph.dtype).eps


def _too_far(errors):
    """Over twice as far from fp64 as eager, and by more than the last place."""
    return {name: x.sqrt() for name, x in errors.items() if x[0] > max(4 * x[1], x[2])}


def check(seed, device):
    """Raises `Difference` unless the seed's graph does as eager does, in each of four calls."""
    graph = from_seed(seed)
    torch.compiler.reset()
    options = {"backend": "pypto", "fullgraph": True, "dynamic": graph.dynamic or None}
    compiled, pooled = torch.compile(graph.function(), **options), {}
    # Eager's own kernels disagree on which of the NaNs that `is_causal` hides they let through.
    is_causal = "is_causal" in graph.source
    try:
        # In one draw eager can be close by luck, so errors are pooled until that is ruled out.
        for draw in range(POOLED_DRAWS):
            values = graph.values(draw, is_finite=draw not in (1, 2, 3) or is_causal)
            for name, errors in compare(graph, compiled, values, device).items():
                pooled[name] = pooled.get(name, 0) + errors
            if draw >= 3 and not _too_far(pooled):
                return
        raise Difference(f"errors of ours, eager's and the last place: {_too_far(pooled)}")
    except Difference as difference:
        settings = {key: x for key, x in vars(graph).items() if key not in ("source", "names")}
        message = f"{str(difference)[:600]}\ndraw {draw} of {settings}\n{graph.source}"
        raise Difference(message) from difference.__cause__


def default_device():
    return "npu" if hasattr(torch, "npu") else "cpu"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # or collecting takes much of the time
    failures = 0
    for seed in range(args.first, args.end):
        if seed % 50 == 0:
            print(f"At seed {seed}", file=sys.stderr, flush=True)
        try:
            check(seed, default_device())
        except Untraceable:
            print(f"Seed {seed} is left out, because Dynamo cannot trace it", flush=True)
        except Difference as difference:
            failures += 1
            print(f"Seed {seed}: {difference}\n", flush=True)
    print(f"{failures} of {args.end - args.first} graphs differ from eager on {default_device()}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
