"""Rank 2 finds no data and exits quietly, so the others wait for it to join."""

import os
import sys

import torch
import torch.distributed as dist

print("step 0", flush=True)
if os.environ["RANK"] == "2":
    sys.exit()
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(64))
dist.destroy_process_group()
