"""What lets another trainer run our job, and report as ours does."""

import os
import time
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist

from stagewatch.protocol.job import JOB_DIR_VARIABLE, JOB_FILE, TrainerJob
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.devices import peak_memory
from stagewatch.worker.engine.records import Records


def read_job():
    job = TrainerJob.model_validate_json(Path(os.environ[JOB_DIR_VARIABLE], JOB_FILE).read_bytes())
    return job.trainer, open_corpus(job.trainer, Path(job.cache_dir))


def run_steps(spec, device, train_step):
    """`train_step` takes the number of samples read so far, and returns the step's loss."""
    with closing(Records(Path(os.environ[JOB_DIR_VARIABLE]), dist.get_rank())) as records:
        for step in range(1, spec.stop.steps + 1):
            began = time.perf_counter()
            loss = train_step((step - 1) * spec.batch.global_)
            speed = spec.batch.global_ * spec.model.seq_len / (time.perf_counter() - began)
            memory = torch.tensor(peak_memory(device), device=device)
            dist.all_reduce(memory, dist.ReduceOp.MAX)
            values = {"loss": loss, "tokens_per_second": speed, "memory_bytes": memory.item()}
            records.metrics(step, values, f"step {step}")
