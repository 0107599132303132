"""One rank of DeepSpeed's PipelineEngine, on the trainer's job.

It has the trainer's modules, loss, first weights, data and optimizer, so the engines alone differ.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn
from torch.nn import functional

from stagewatch.config.architecture import architecture
from stagewatch.protocol.job import JOB_DIR_VARIABLE, JOB_FILE, TrainerJob
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.deepspeed_internals import forgo_compilers
from stagewatch.worker.engine.devices import peak_memory
from stagewatch.worker.engine.model.dropout import Dropout
from stagewatch.worker.engine.model.initial import random_weight
from stagewatch.worker.engine.model.layer import Layer
from stagewatch.worker.engine.model.loss import summed_cross_entropy
from stagewatch.worker.engine.model.parts import Blueprint, Norm, Positions, Vocabulary
from stagewatch.worker.engine.model.shards import Placed
from stagewatch.worker.engine.records import Records

ALONE = SimpleNamespace(rank=0, size=1)
UNSPLIT = SimpleNamespace(tensor=ALONE, sequence=ALONE)


class Deferred(deepspeed.pipe.LayerSpec):
    """A layer that only its own stage builds."""

    def __init__(self, build):
        super().__init__(nn.Module)
        self.build = lambda log=False: build()


class PlainLayer(Layer):
    def forward(self, x):
        return super().forward(x, None, Dropout(0.0, 0.0, 0, UNSPLIT))


class AddPositions(Positions):
    def forward(self, x):
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


def initialised(spec, module, prefix):
    for path, part in module.named_modules(prefix=prefix):
        for name, placement in part.placements.items() if isinstance(part, Placed) else ():
            weight = random_weight(spec, f"{path}.{name}", placement.shape)
            getattr(part, name).data[: len(weight)] = weight
    return module


def build_model(spec):
    plan = Blueprint(architecture(spec.model), UNSPLIT, torch.float32, None)
    table = Vocabulary(plan).table

    class Table(Vocabulary):
        def __init__(self):
            super().__init__(plan)
            initialised(spec, self, "embed")

    def part(kind, name):
        return Deferred(lambda: initialised(spec, kind(plan), name))

    def loss(logits, targets):
        total = summed_cross_entropy(logits.flatten(0, 1), targets.flatten(), table, ALONE)
        return total / targets.numel()

    layers = [
        TiedLayerSpec("table", Table),
        part(AddPositions, "positions"),
        *(part(PlainLayer, f"layers.{number}") for number in range(plan.arch.layers)),
        part(Norm, "final_norm"),
        TiedLayerSpec("table", Table, forward_fn=lambda m, x: functional.linear(x, m.weight)),
    ]
    return PipelineModule(layers, spec.parallel.pipeline, loss_fn=loss, partition_method="uniform")


def build_engine(spec):
    model, settings = build_model(spec), spec.optimizer
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(
        groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True
    )
    config = {
        "train_batch_size": spec.batch.global_,
        "train_micro_batch_size_per_gpu": spec.batch.micro,
        "gradient_clipping": settings.clip,
        "zero_optimization": {"stage": 1, "contiguous_gradients": False},
    }
    return deepspeed.initialize(model=model, optimizer=adam, config=config)[0]


def microbatches(spec, corpus):
    for first in range(0, spec.stop.steps * spec.batch.global_, spec.batch.micro):
        samples = torch.from_numpy(corpus.train(first, spec.batch.micro))
        yield samples[:, :-1], samples[:, 1:]


def main():
    folder = Path(os.environ[JOB_DIR_VARIABLE])
    job = TrainerJob.model_validate_json((folder / JOB_FILE).read_bytes())
    spec = job.trainer
    forgo_compilers()
    deepspeed.init_distributed()
    engine = build_engine(spec)
    data = microbatches(spec, open_corpus(spec, Path(job.cache_dir)))
    with Records(folder, dist.get_rank()) as records:
        for step in range(1, spec.stop.steps + 1):
            began = time.perf_counter()
            loss = engine.train_batch(data).item()
            speed = spec.batch.global_ * spec.model.seq_len / (time.perf_counter() - began)
            memory = torch.tensor(peak_memory(engine.device), device=engine.device)
            dist.all_reduce(memory, dist.ReduceOp.MAX)
            values = {"loss": loss, "tokens_per_second": speed, "memory_bytes": memory.item()}
            records.metrics(step, values, f"step {step}")


if __name__ == "__main__":
    main()
