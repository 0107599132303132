"""Ranks 0 and 1 communicate from worker threads, and both receive first."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist


def exchange(receive_first):
    calls = [dist.recv, dist.send] if receive_first else [dist.send, dist.recv]
    for call in calls:
        call(torch.ones(16), rank ^ 1)


dist.init_process_group("gloo")
rank = dist.get_rank()
with ThreadPoolExecutor(1) as pool:
    for step in range(8):
        print(f"step {step}", flush=True)
        pool.submit(exchange, rank % 2 or (rank == 0 and step == 4)).result()
        dist.all_reduce(torch.ones(64))
dist.destroy_process_group()
