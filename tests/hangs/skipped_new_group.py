"""Rank 3 does not make the group that the others make."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    if step == 4 and rank != 3:
        evaluation_group = dist.new_group()
    dist.all_reduce(torch.ones(64))
dist.destroy_process_group()
