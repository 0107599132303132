"""Torch's pipeline schedules, run on this rank's stages."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from stagewatch.config.layout import rounds
from stagewatch.config.spec import ParallelSpec

from ..probe.marks import mark
from .batches import Batch
from .model.network import Network
from .zero import Zero

ONE_STAGE = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}
SEVERAL_STAGES = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Pipeline:
    """Torch gives each microbatch a receive buffer, so a large batch runs in bounded rounds."""

    def __init__(self, parallel: ParallelSpec, network: Network, zero: Zero) -> None:
        self._parallel, self._network, self._zero = parallel, network, zero
        self._topology = network.plan.topology
        self._stages = [_StageModule(network, stage) for stage in network.stages]
        self._built_for: tuple[object, ...] = ()
        self._schedules: dict[int, Any] = {}
        self._loss_factor = 1.0
        self._total = torch.zeros((), dtype=torch.float64, device=self._topology.device)

    def run(self, batch: Batch, training: bool) -> Tensor:
        """This rank's summed loss. When training, the gradients are left for the update."""
        # The engine averages over data ranks, and takes the loss scale out again.
        self._loss_factor = self._zero.loss_scale * self._topology.data.size / batch.tokens
        self._total = torch.zeros_like(self._total)
        counts = rounds(self._parallel, batch.microbatches)
        if (wanted := (batch.shape, set(counts), training)) != self._built_for:
            self._schedules = {n: self._build(batch.shape, n, training) for n in set(counts)}
            self._built_for = wanted
        first = 0
        for count in counts:
            self._run_round(batch, range(first, first + count), training)
            first += count
        if training:
            self._sum_tied_gradients()
        return self._total

    def _run_round(self, batch: Batch, microbatches: range, training: bool) -> None:
        for stage in self._stages:
            stage.start_round(batch, microbatches)

        inputs, targets = [], None
        if self._network.first:
            inputs.append(torch.cat([batch.load(number)[0] for number in microbatches]))
        if self._network.last:
            targets = torch.cat([batch.load(number)[1] for number in microbatches])
        schedule = self._schedules[len(microbatches)]
        run = schedule.step if training else schedule.eval
        try:
            run(*inputs, target=targets, return_outputs=False)
        except RuntimeError as error:
            # Torch wraps a stage's error in a dump of its arguments, which hides what went wrong.
            raise (error.__cause__ or error) from None

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        loss = self._network.loss(hidden, targets)
        self._total += loss.detach()
        return loss * self._loss_factor

    def _sum_tied_gradients(self) -> None:
        embed, ends = self._network.embed, self._topology.ends
        if self._network.plan.arch.tied_embeddings and embed is not None:
            dist.all_reduce(embed.weight.grad, group=ends)

    def _build(self, shape: tuple[int, int], microbatches: int, training: bool) -> Any:
        """Shapes are given, not sent: a stage cannot miss a change of length."""
        name, plan = self._parallel.schedule_name, self._network.plan
        tokens = torch.empty(shape, dtype=torch.int64, device="meta")
        hidden = torch.empty(
            (*shape, plan.arch.hidden), dtype=plan.dtype, device="meta", requires_grad=training
        )
        weight_pass = plan.gradients.take_deferred if plan.gradients else None
        stages: list[Any] = [
            pipelining.PipelineStage(
                module,
                module.stage,
                self._network.stage_count,
                self._topology.device,
                input_args=tokens if module.stage == 0 else hidden,
                output_args=hidden,
                group=self._topology.pipeline.group,
                dw_builder=weight_pass,
            )
            for module in self._stages
        ]
        if name in ONE_STAGE:
            return ONE_STAGE[name](stages[0], microbatches, self._loss, scale_grads=False)
        return SEVERAL_STAGES[name](stages, microbatches, self._loss, scale_grads=False)


class _StageModule(nn.Module):
    """One stage as torch wants it. Every schedule runs a stage's microbatches forward in order."""

    def __init__(self, network: Network, stage: int) -> None:
        super().__init__()
        self.stage = stage
        self._run = network.run_stage
        self._coming: Iterator[tuple[int, int]] = iter(())

    def start_round(self, batch: Batch, microbatches: range) -> None:
        self._coming = ((number, batch.dropout_seed(number)) for number in microbatches)

    def forward(self, x: Tensor) -> Tensor:
        microbatch, seed = next(self._coming)
        mark(stage=self.stage, microbatch=microbatch)
        output = self._run(self.stage, x, seed)
        if output.requires_grad:
            output.register_hook(lambda _: mark(stage=self.stage, microbatch=microbatch))
        return output
