"""Rank 2 gathers while the others reduce, and all of them wait through futures."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    if rank == 2 and step == 4:
        work = dist.all_gather(list(torch.ones(4, 64)), torch.ones(64), async_op=True)
    else:
        work = dist.all_reduce(torch.ones(64), async_op=True)
    work.get_future().then(lambda done: done.value()).wait()
dist.destroy_process_group()
