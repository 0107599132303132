"""Every rank waits for its batched receive before it sends to the next."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(8):
    print(f"step {step}", flush=True)
    receive = dist.P2POp(dist.irecv, torch.ones(16), (rank - 1) % 4)
    send = dist.P2POp(dist.isend, torch.ones(16), (rank + 1) % 4)
    for batch in [[receive], [send]] if step == 4 else [[receive, send]]:
        for work in dist.batch_isend_irecv(batch):
            work.wait()
dist.destroy_process_group()
