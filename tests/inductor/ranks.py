"""Trains the GPT on two gloo ranks, and saves the losses: `ranks.py ddp|tp FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from inductor.gpt import GPT, batches, train
from inductor.harness import profiled
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS, WIDTH = 5, 160


def main(rank, kind, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model, data = GPT(WIDTH), batches(STEPS)
    if kind == "ddp":
        # The weights fill more than one bucket, so Dynamo cuts the graph.
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        data = data.chunk(2, dim=1)[rank].contiguous()
    else:
        plan = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
        plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("project", "down")}
        parallelize_module(model, dist.device_mesh.init_device_mesh("cpu", (2,)), plan)
    compiled = torch.compile(model, backend="pypto")
    losses = train(compiled, data)
    _, calls = profiled(train, compiled, data[:1])
    torch.save((losses, dict(calls)), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1], Path(sys.argv[2])), nprocs=2)
