"""Rank 1 loops forever, while a thread on every rank goes on exchanging heartbeats."""

import threading
import time

import torch
import torch.distributed as dist


def beat(group):
    while True:
        dist.all_reduce(torch.ones(1), group=group)
        time.sleep(0.2)


def find_boundary(position):
    while position % 2:
        position += 2


dist.init_process_group("gloo")
rank = dist.get_rank()
threading.Thread(target=beat, args=[dist.new_group()], daemon=True).start()
for step in range(8):
    print(f"step {step}", flush=True)
    find_boundary(rank == 1 and step == 4)
    dist.all_reduce(torch.ones(64))
