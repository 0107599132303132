"""Healthy: calls that differ between ranks by design, before a slow rank and a second start."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
print("step 0", flush=True)
if rank == 0:
    for _ in range(3):
        dist.recv(torch.ones(4))
else:
    dist.send(torch.ones(4), 0)
dist.gather(torch.ones(4), list(torch.ones(4, 4)) if rank == 0 else None)
dist.all_gather_object([None] * 4, "x" * 100 * rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
with model.join():
    for _ in range(2 + rank):
        model(torch.ones(2, 8)).sum().backward()
pending = dist.all_reduce(torch.ones(8), async_op=True)
time.sleep(10 if rank == 3 else 0)
dist.all_to_all_single(torch.ones(4 * (rank + 1)), torch.ones(10), [rank + 1] * 4, [1, 2, 3, 4])
pending.wait()
dist.destroy_process_group()
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=4)
dist.barrier()
dist.destroy_process_group()
