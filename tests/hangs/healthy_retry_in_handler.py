"""Healthy: rank 2 handles an error slowly, then joins the collective from inside its handler."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    try:
        if rank in (1, 2) and step == 4:
            raise MemoryError("the batch is too large")
        dist.all_reduce(torch.ones(64))
    except MemoryError:
        time.sleep(12 if rank == 2 else 0)
        dist.all_reduce(torch.ones(64))
dist.destroy_process_group()
