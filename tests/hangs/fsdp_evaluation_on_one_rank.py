"""Under FSDP a forward pass gathers weights, but only rank 1 evaluates."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank = dist.get_rank()
model = fully_shard(torch.nn.Linear(8, 8))
for step in range(8):
    print(f"step {step}", flush=True)
    model(torch.ones(2, 8)).sum().backward()
    if rank == 1 and step == 4:
        with torch.no_grad():
            model(torch.zeros(2, 8))
    dist.barrier()
dist.destroy_process_group()
