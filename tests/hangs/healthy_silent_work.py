"""Healthy: every rank works for a long time without communicating, and rank 0 again at the end."""

import time

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
print("step 0", flush=True)
dist.barrier()
time.sleep(12)
dist.barrier()
dist.destroy_process_group()
time.sleep(8 if rank == 0 else 0)
