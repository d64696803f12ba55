"""Takes each piece of synchronization out of each library kernel, and expects a finding."""

import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import randn

import pypto_ops
from pypto_ops.ir.nodes import Op, blocks_of, walk
from pypto_ops.ir.passes.origins import Origins
from pypto_ops.planning.policy.ascend import AscendPolicy
from pypto_ops.registry.op import public_ops
from pypto_ops.registry.samples import Layer, layer_sample
from pypto_ops.runtime.emit import rehearsal
from pypto_ops.runtime.simulation import SimTarget, Simulation

ops = torch.ops.pypto
SYNC_FAMILIES = ("flag", "cross_core", "barrier", "mutex", "sync_all")


def half(*shape):
    return randn(*shape, dtype=torch.float16).requires_grad_()


def and_backward(*outs):
    torch.autograd.backward(outs, [torch.randn_like(out) for out in outs])


def int8(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8)


def on_cores(count):
    return mock.patch.object(SimTarget, "workers", lambda self, core: count)


def attend():
    q, k, v, mask = half(1, 2, 260, 16), half(1, 1, 390, 16), half(1, 1, 390, 16), half(260, 390)
    and_backward(ops.attention(q, k, v, mask))
    and_backward(ops.attention(q, k, v, half(1, 390)))  # whose gradient sums over the queries
    with on_cores(2):  # which take several parts of the keys each
        ops.attention(half(1, 18, 1, 16), half(1, 3, 9000, 16), half(1, 3, 9000, 16))


def attend_paged():
    """The other forms of attention have the same synchronization as this and the plain one."""
    lengths = {"seqused_k": torch.tensor([4200, 0, 4000, 700])}
    cache, table = half(88, 48, 1, 16).detach(), torch.randperm(88).expand(4, 88)
    args = half(9, 3, 16), cache, cache, torch.tensor([0, 2, 3, 4, 9]), None, 5, 4200
    ops.varlen_attention(*args, sinks=half(3), block_table=table, **lengths)


def split_between_cores():
    with on_cores(2):
        ops.linear(half(9, 20000), half(30, 20000), half(30), "relu", half(9, 30))
        ops.softmax(half(1, 50000))


def rotate():
    for interleaved in (False, True):
        and_backward(
            ops.rope(half(8, 33, 128), half(33, 128), half(33, 128), interleaved=interleaved)
        )


def multiply_quantized():
    ops.quant_matmul(int8(300, 900), int8(900, 300), randn(300), randn(300), randn(300))
    # With a short K, only their own ids guard the rings of MX scales.
    for k, dtype in ((1152, torch.float32), (256, torch.float16)):
        a, b = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (130, 270))
        mx = [torch.ones(rows, k // 32, dtype=torch.float8_e8m0fnu) for rows in (130, 270)]
        for scale_a, scale_b in (mx, (randn(130, k // 128), randn(3, k // 128))):
            ops.quant_matmul(a, b.t(), scale_a, scale_b.t(), randn(270, dtype=dtype), dtype)


def multiply_by_a_quantized_weight():
    weight, scales = int8(270, 768).byte(), half(270, 96).detach()
    and_backward(ops.weight_quant_linear(half(20, 1536), weight, scales, scales, half(270)))
    ops.weight_quant_linear(half(20, 64), int8(270, 64), scales[:, :1], None, randn(270))


# Each is large enough for one core to go round each ring more than once.
WORKLOADS = {
    op: layer_sample(op, Layer(torch.float16, tokens=33, width=4096, head_size=128)).run
    for op in public_ops()
} | {
    "matmul": lambda: ops.matmul(half(300, 600), half(600, 300)),
    "linear": lambda: ops.linear(half(300, 600), half(300, 600), half(300), "gelu", half(300, 300)),
    "split": split_between_cores,
    "linear_backward": lambda: and_backward(
        ops.linear(half(600, 600), half(600, 600), half(600), "gelu")
    ),
    "quant_matmul": multiply_quantized,
    "weight_quant_linear": multiply_by_a_quantized_weight,
    "attention": attend,
    "varlen_attention": attend_paged,
    "grouped_mm": lambda: and_backward(
        ops.grouped_mm(half(700, 600), half(3, 600, 300), torch.tensor([600, 600, 650]))
    ),
    "rope": rotate,
    "linear_cross_entropy": lambda: and_backward(
        ops.linear_cross_entropy(half(300, 600), half(300, 600), torch.arange(300))
    ),
}
QUICK = ("add", "linear")

# Mutex ids that a kernel is right without, as patterns of "kernel core: ids of group". No flag or
# barrier is among them.
JUSTIFIED = [
    # A column has the id of its line, and the vector pipe has waited for that id already.
    r"(attention|attention_dq|merge_parts) vector: ids of \S*(logsumexp|p_sums).columns",
    # In L0, MX scales share their operand's id, which the moves on either side take too.
    r"mx_matmul cube: ids of (l0.rights|scales.lefts)",
    # Other loads on the same pipe come just after these, and their ids order both.
    r"quant_matmul vector: ids of scale_ring",
    r"weight_quant_matmul vector: ids of w.zero_ring",
    r"attention_dq cube: ids of cube.grads",
    r"attention_dk_dv cube: ids of cube.(keys|values)",
]


def record_launches(workload, monkeypatch):
    launches, launch = {}, Simulation.launch

    def record(self, values, block_dim, stream):
        launches.setdefault(self._executable.legend.kernel, (values, block_dim))
        launch(self, values, block_dim, stream)

    with monkeypatch.context() as patch, pypto_ops.target("sim"), on_cores(1):
        patch.setattr(Simulation, "launch", record)
        # A product's last tiles are then short, and take another path than the tall ones.
        patch.setattr(AscendPolicy, "gemm_tile", lambda _, plan, problem: (256, 128, problem.k))
        workload()
    return launches


def pipes_that_lock(program, ids):
    """An id that one pipe alone locks orders nothing. Huawei's compiler needs it for a `move`."""
    origins, wanted = Origins(program), set(sum(ids, ()))
    return {
        call.pipe
        for call in walk(program.body)
        for tile in getattr(call, "locks", ())
        if any(wanted & set(sum(group.mutex_ids, ())) for group in origins.of(tile))
    }


def name_of(group):
    """Such as `state.acc.buffer`: the variables that it is assigned to, from the kernel's on."""
    names, location = [], group.location
    while location:
        names += re.findall(r"^\s*(\w+) = ", location.text)
        location = location.caller
    return ".".join(reversed(names))


def mutations(kernel):
    """Changes `kernel` in one way for each step, and yields what it removed."""
    for program in kernel.programs:
        blocks = [
            program.body,
            *(b for statement in walk(program.body) for b in blocks_of(statement)),
        ]
        for block in blocks:
            for position, call in enumerate(list(block)):
                if isinstance(call, Op) and call.definition.family in SYNC_FAMILIES:
                    del block[position]
                    yield f"{program.core.value}: {call.location.text.strip()}"
                    block.insert(position, call)
        for group in program.groups:
            if any(ids := group.mutex_ids) and len(pipes_that_lock(program, ids)) > 1:
                group.mutex_ids = ((),) * len(ids)
                yield f"{program.core.value}: ids of {name_of(group)}"
                group.mutex_ids = ids


def is_reported(kernel, values, block_dim):
    with pypto_ops.findings("raise"), warnings.catch_warnings():
        warnings.simplefilter("error", pypto_ops.KernelWarning)
        try:
            SimTarget().build(kernel, 600).launch(values, block_dim, None)
        except (pypto_ops.SanitizerError, pypto_ops.KernelWarning):
            return True
    return False


def survivors_of(workload, monkeypatch):
    """The statements whose removal goes unreported, and the ids that no variant misses."""
    survivors, reported = set(), set()
    for kernel, launch in record_launches(workload, monkeypatch).items():
        assert not is_reported(kernel, *launch)
        for removed in mutations(kernel):
            (reported if is_reported(kernel, *launch) else survivors).add(
                f"{kernel.name} {removed}"
            )
    assert reported
    return {removal for removal in survivors if "ids of" not in removal or removal not in reported}


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in WORKLOADS]
)
def test_every_removal_is_reported(name, monkeypatch):
    monkeypatch.setenv("PYPTO_VECTOR_FUSION", "0")  # findings come from the kernel as written
    survivors = survivors_of(WORKLOADS[name], monkeypatch)
    assert sorted(x for x in survivors if not re.fullmatch("|".join(JUSTIFIED), x)) == []


def test_the_workloads_launch_every_kernel():
    folder = Path(pypto_ops.__file__).parent / "kernels"
    sources = "".join(file.read_text() for file in folder.glob("*/*.py"))
    with rehearsal("sim") as variants:
        for workload in WORKLOADS.values():
            workload()
    declared = re.findall(r"@pl\.jit\(.*?\)\ndef (\w+)", sources, re.DOTALL)
    assert {variant.name for variant in variants} == set(declared)
