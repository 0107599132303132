"""The two-rank jobs that benchmarks.probe runs. Rank 0 prints its figures as one JSON line.

probe_jobs.py JOB ROWS
"""

import json
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from stagewatch.worker.probe.layout import RING_SLOTS

CALLS = 400
STEPS = 20
ROWS = int(sys.argv[2])


def calls() -> dict[str, float]:
    """CPU seconds of the calling thread, so that waiting for the peer does not count."""
    tensor, gathered, weights = torch.ones(256), torch.ones(512), torch.ones(8, 1 << 19)
    transfer = dist.recv if dist.get_rank() else dist.send
    kinds: dict[str, Callable[[], object]] = {
        "sharding": lambda: dist.all_gather_single(gathered, tensor),
        "collective": lambda: dist.all_reduce(tensor),
        "transfer": lambda: transfer(tensor, 1 - dist.get_rank()),
    }
    figures = {}
    for _ in range(RING_SLOTS):  # As in a long job, each record then replaces an old one.
        kinds["transfer"]()
    for kind, call in kinds.items():
        # In a real job, the work between two calls has emptied the processor's caches.
        for caches, work in (("warm", lambda: None), ("cold", lambda: weights.add_(1))):
            figures[f"{kind} {caches}"] = call_seconds(call, work)
    return figures


def call_seconds(call: Callable[[], object], work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(CALLS):
        work()
        start = time.thread_time()
        call()
        seconds.append(time.thread_time() - start)
    return median(seconds)


def empty_hook() -> dict[str, float]:
    """What any hook in the dispatcher costs that is written in Python."""
    from stagewatch.worker.probe import operators

    operator = torch.ops.c10d.allreduce_.default
    operators.intercept(operator, lambda proceed, args: proceed(*args))
    return calls()


def layers(count: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(count)))


def timed(step: Callable[[], object]) -> dict[str, float]:
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return {"step": median(seconds)}


def pipeline() -> dict[str, float]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(layers(8), dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 8, loss_fn=torch.nn.functional.mse_loss)
    batch = torch.ones(8 * ROWS, 512)

    def step() -> None:
        schedule.step(*[batch] * stage.is_first, target=batch)
        dist.all_reduce(torch.ones(1))

    return timed(step)


def zero_three() -> dict[str, float]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = layers(16)
    zero = {"stage": 3, "reduce_bucket_size": 300_000, "stage3_prefetch_bucket_size": 0}
    zero["stage3_max_reuse_distance"] = 0
    config = {"train_micro_batch_size_per_gpu": 4 * ROWS, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        engine.backward(engine(torch.ones(4 * ROWS, 512)).square().mean())
        engine.step()

    return timed(step)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = {job.__name__: job for job in (calls, empty_hook, pipeline, zero_three)}[sys.argv[1]]()
    if dist.get_rank() == 0:
        print("figures", json.dumps({"steps": STEPS, **result}))
    dist.destroy_process_group()
