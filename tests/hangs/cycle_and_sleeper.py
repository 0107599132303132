"""Two faults at once: ranks 0 and 1 both receive, and rank 3 sleeps."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    if rank == 3 and step == 4:
        time.sleep(3600)
    if rank % 2 or (rank == 0 and step == 4):
        dist.recv(torch.ones(16), rank ^ 1)
    else:
        dist.send(torch.ones(16), rank ^ 1)
    dist.barrier()
dist.destroy_process_group()
