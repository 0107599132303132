"""Gathering a DTensor is collective, but only rank 0 does it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
rank = dist.get_rank()
weight = distribute_tensor(torch.ones(8, 8), mesh, [Shard(0)])
for step in range(8):
    print(f"step {step}", flush=True)
    if rank == 0 and step == 4:
        print(weight.full_tensor().norm())
    dist.all_reduce(torch.ones(3))
dist.destroy_process_group()
