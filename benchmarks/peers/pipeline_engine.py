"""One rank of DeepSpeed's PipelineEngine, on the trainer's job.

It has the trainer's layers, first weights, data and AdamW, so the engines and the head differ.
"""

from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn
from torch.nn import functional

from benchmarks.peers.job import read_job, run_steps
from stagewatch.config.architecture import architecture
from stagewatch.worker.engine.model.context import Context, Microbatch
from stagewatch.worker.engine.model.dropout import Dropout
from stagewatch.worker.engine.model.initial import random_weight
from stagewatch.worker.engine.model.layer import Layer
from stagewatch.worker.engine.model.operations import operations
from stagewatch.worker.engine.model.parts import Blueprint, Norm, Positions, Vocabulary
from stagewatch.worker.engine.model.shards import Placed
from stagewatch.worker.engine.optimizer.deepspeed_internals import forgo_compilers

ALONE = SimpleNamespace(rank=0, size=1)
UNSPLIT = SimpleNamespace(tensor=ALONE, sequence=ALONE)


class Deferred(deepspeed.pipe.LayerSpec):
    """A layer that only its own stage builds."""

    def __init__(self, build):
        super().__init__(nn.Module)
        self.build = lambda log=False: build()


class PlainLayer(Layer):
    def forward(self, x):
        return super().forward(x, Context(Microbatch(0, 1, 1), None, Dropout(0, 0, 0, UNSPLIT)))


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
    arch = architecture(spec.model)
    plan = Blueprint(arch, UNSPLIT, torch.float32, None, operations(arch, compiled=False))

    class Table(Vocabulary):
        def __init__(self):
            super().__init__(plan)
            initialised(spec, self, "embed")

    def part(kind, name, *more):
        return Deferred(lambda: initialised(spec, kind(plan, *more), name))

    def loss(logits, targets):
        return functional.cross_entropy(
            logits.flatten(0, 1)[:, : arch.vocab_size], targets.flatten()
        )

    layers = [
        TiedLayerSpec("table", Table),
        part(AddPositions, "positions"),
        *(part(PlainLayer, f"layers.{number}", number) for number in range(arch.layers)),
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
        samples = torch.from_numpy(corpus.train_rows(first, spec.batch.micro).tokens)
        yield samples[:, :-1], samples[:, 1:]


def main():
    spec, corpus = read_job()
    forgo_compilers()
    deepspeed.init_distributed()
    engine, data = build_engine(spec), microbatches(spec, corpus)
    run_steps(spec, engine.device, lambda _: engine.train_batch(data).item())


if __name__ == "__main__":
    main()
