"""Two faults at once: rank 0 is stopped by a signal, and rank 2 loops forever."""

import os
import signal

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    if rank == 0 and step == 4:
        os.kill(os.getpid(), signal.SIGSTOP)
    while rank == 2 and step == 4:
        pass
    dist.all_reduce(torch.ones(64))
dist.destroy_process_group()
