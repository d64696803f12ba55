"""Patched models on the stand-in NPU, where the kernels run on `sim`, against eager on a CPU."""

import copy
import sys

import torch

import pypto_ops
import pypto_ops.standin

pypto_ops.standin.install()

from tiny_models import OpNames, assert_close, greedy_tokens, loss_and_gradients, tiny  # noqa: E402

for name in sys.argv[1:]:
    torch.manual_seed(0)
    eager = tiny(name)
    patched = pypto_ops.patch(copy.deepcopy(eager).to("npu"))
    with pypto_ops.findings("raise"), OpNames() as ran:
        tokens, grads = greedy_tokens(patched), loss_and_gradients(patched)
    assert torch.equal(tokens, greedy_tokens(eager))
    assert_close(grads, loss_and_gradients(eager))
    assert not ran.aten_products, ran.aten_products
    print(name)

norm, x = torch.nn.LayerNorm(72).to("npu"), torch.ones(3, 72, dtype=torch.bfloat16, device="npu")
with torch.autocast("npu", torch.bfloat16):
    assert norm(x).dtype is pypto_ops.patch(norm)(x).dtype
