"""The last stage expects a fifth microbatch, while the stage before it waits for a gradient."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    microbatches = 5 if rank == 3 and step == 4 else 4
    for source, target in ((rank - 1, rank + 1), (rank + 1, rank - 1)):
        for _ in range(microbatches):
            tensor = torch.ones(32)
            if 0 <= source < 4:
                dist.recv(tensor, source)
            if 0 <= target < 4:
                dist.send(tensor, target)
dist.destroy_process_group()
