"""In a 2 × 2 layout rank 3 opens a pipe that nobody reads; rank 0 shares no group with it."""

import os
import tempfile

import torch
import torch.distributed as dist


def save_shard():
    path = os.path.join(tempfile.mkdtemp(), "shard.pt")
    os.mkfifo(path)
    with open(path, "wb") as shard:
        shard.write(b"weights")


dist.init_process_group("gloo")
rank = dist.get_rank()
tensor_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
data_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
for step in range(8):
    print(f"step {step}", flush=True)
    if rank == 3 and step == 4:
        save_shard()
    dist.all_reduce(torch.ones(64), group=tensor_group)
    dist.all_reduce(torch.ones(64), group=data_group)
dist.destroy_process_group()
