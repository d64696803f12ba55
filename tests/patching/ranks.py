"""One of two ranks, which compare sharded, patched models with whole, unpatched ones."""

import copy
import sys

import torch
import torch.distributed as dist
import transformers
from tiny_models import OpNames, assert_close, greedy_tokens, left_padded, loss_and_gradients, tiny
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pypto_ops


def whole(tensors):
    return {name: getattr(x, "full_tensor", x.clone)() for name, x in tensors.items()}


def check(sharded, eager):
    with OpNames() as ran:
        grads = loss_and_gradients(sharded)
    assert_close(whole(grads), loss_and_gradients(eager))
    assert not ran.aten_products and {"pypto::rms_norm", "pypto::linear"} <= ran.names, ran.names
    assert torch.equal(greedy_tokens(sharded), greedy_tokens(eager))


def loaded_in_shards(eager, folder, **sizes):
    """transformers' own parallelism, which is in place before `patch` is called."""
    config = transformers.distributed.DistributedConfig(**sizes)
    return pypto_ops.patch(type(eager).from_pretrained(folder, distributed_config=config))


def with_torchs_tensor_parallelism(model):
    plan = dict.fromkeys(
        ["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"], ColwiseParallel()
    )
    plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel())
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def with_fsdp(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_that_fsdp_averages_two_batches(eager):
    sharded, tokens = with_fsdp(pypto_ops.patch(copy.deepcopy(eager))), left_padded()["input_ids"]
    grads = []
    for model, batch in [(sharded, tokens[dist.get_rank()][None]), (eager, tokens[:2])]:
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
        grads.append(whole({name: x.grad for name, x in model.named_parameters()}))
    assert_close(*grads)


if __name__ == "__main__":
    rank, folder, *names = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in names:
        torch.manual_seed(0)
        eager, saved = tiny(name), f"{folder}/{name}"
        eager.save_pretrained(saved)
        dist.barrier()
        check(loaded_in_shards(eager, saved, tp_size=2), eager)
        if hasattr(eager.model.layers[-1].mlp, "experts"):
            check(loaded_in_shards(eager, saved, tp_size=2, ep_size=2), eager)
        for shard in [with_fsdp, with_torchs_tensor_parallelism][: 2 if name == "llama" else 1]:
            check(shard(pypto_ops.patch(copy.deepcopy(eager))), eager)
            check(pypto_ops.patch(shard(copy.deepcopy(eager))), eager)
        if name == "llama":
            check_that_fsdp_averages_two_batches(eager)
        print(name)
    dist.barrier()
    dist.destroy_process_group()
