"""Healthy: ranks 0 and 1 both receive, until a timer thread of rank 0 sends."""

import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
print("step 0", flush=True)
if rank == 0:
    threading.Timer(12, dist.send, [torch.ones(16), 1]).start()
if rank < 2:
    dist.recv(torch.ones(16), rank ^ 1)
if rank == 1:
    dist.send(torch.ones(16), 0)
dist.barrier()
dist.destroy_process_group()
