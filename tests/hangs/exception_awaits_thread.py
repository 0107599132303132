"""Rank 1 raises, and its clean-up waits for a thread that never ends."""

import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
finished = threading.Event()
uploader = threading.Thread(target=finished.wait)
uploader.start()
try:
    for step in range(8):
        print(f"step {step}", flush=True)
        if rank == 1 and step == 4:
            raise OSError("no space left for shard 3")
        dist.all_reduce(torch.ones(64))
    finished.set()
finally:
    uploader.join()
dist.destroy_process_group()
