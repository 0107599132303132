"""In torch's 1F1B schedule, stage 2 takes a lock that it already holds."""

import threading

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

cache_lock = threading.Lock()


class Layer(torch.nn.Linear):
    def forward(self, x):
        with cache_lock:
            if rank == 2 and step == 3:
                self.refill_cache()
        return super().forward(x)

    def refill_cache(self):
        with cache_lock:
            pass


dist.init_process_group("gloo")
rank = dist.get_rank()
stage = PipelineStage(Layer(8, 8), rank, 4, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
for step in range(8):
    print(f"step {step}", flush=True)
    schedule.step(*[torch.ones(8, 8)] * (rank == 0), target=torch.ones(8, 8))
dist.destroy_process_group()
