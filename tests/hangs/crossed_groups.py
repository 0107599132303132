"""Ranks 0 and 1 share two groups, and use them in opposite orders."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
for step in range(8):
    print(f"step {step}", flush=True)
    if rank < 2:
        for group in reversed(groups) if rank == 1 and step == 4 else groups:
            dist.all_reduce(torch.ones(64), group=group)
    dist.barrier()
dist.destroy_process_group()
