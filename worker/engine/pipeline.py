"""Torch's pipeline schedules, run on this rank's stages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from stagewatch.config.layout import rounds
from stagewatch.config.spec import ParallelSpec

from ..probe.marks import mark
from .batches import Batch
from .model.context import Microbatch
from .model.network import Network

ONE_STAGE = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}
SEVERAL_STAGES = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Pipeline:
    """Torch gives each microbatch a receive buffer, so a large batch runs in bounded rounds."""

    def __init__(self, parallel: ParallelSpec, network: Network) -> None:
        self._parallel, self._network = parallel, network
        self._topology = network.plan.topology
        self._stages = [_StageModule(network, stage) for stage in network.stages]
        self._built_for: tuple[object, ...] = ()
        self._schedules: dict[int, Any] = {}
        self._total = torch.zeros((), dtype=torch.float64, device=self._topology.device)

    def run(self, batch: Batch, loss_factor: float) -> Tensor:
        """This rank's summed loss. When training, the gradients are left for the update."""
        training = self._network.training
        self._total = torch.zeros_like(self._total)
        counts = rounds(self._parallel, batch.microbatches)
        if (wanted := (batch.shape, set(counts), training)) != self._built_for:
            self._schedules = {n: self._build(batch.shape, n, training) for n in set(counts)}
            self._built_for = wanted
        first = 0
        for count in counts:
            self._run_round(batch, range(first, first + count), loss_factor)
            first += count
        return self._total

    def _run_round(self, batch: Batch, microbatches: range, loss_factor: float) -> None:
        described = {number: batch.describe(number, loss_factor) for number in microbatches}
        for stage in self._stages:
            stage.coming = iter(described.items())

        inputs, targets = [], None
        if self._network.first:
            inputs.append(torch.cat([batch.load(number)[0] for number in microbatches]))
        if self._network.last:
            targets = torch.cat([batch.load(number)[1] for number in microbatches])
        schedule = self._schedules[len(microbatches)]
        run = schedule.step if self._network.training else schedule.eval
        try:
            run(*inputs, target=targets, return_outputs=False)
        except RuntimeError as error:
            # Torch wraps a stage's error in a dump of its arguments, which hides what went wrong.
            raise (error.__cause__ or error) from None

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        loss = self._network.loss(hidden, targets, self._stages[-1].latest.token_weight)
        self._total += loss.detach()
        return loss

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
        self.coming: Iterator[tuple[int, Microbatch]] = iter(())
        self.latest: Microbatch

    def forward(self, x: Tensor) -> Tensor:
        microbatch, self.latest = next(self.coming)
        place = partial(mark, stage=self.stage, microbatch=microbatch)
        place(doing="forward")
        output = self._run(self.stage, x, self.latest)
        if output.requires_grad:
            output.register_hook(lambda _: place(doing="backward"))
        return output
