"""It finishes, on corrupt data: stage 2 misses a change of length, and gloo does not mind."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    length = 32 if step < 4 else 16
    if rank > 0:
        dist.recv(torch.ones(32 if rank == 2 else length), rank - 1)
    if rank < 3:
        dist.send(torch.ones(length), rank + 1)
dist.barrier()
dist.destroy_process_group()
