"""An attempt, from its first weights to its last checkpoint."""

import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from stagewatch.config.flops import flops_per_token
from stagewatch.config.periods import describe_change
from stagewatch.config.progress import Step, finished, totals
from stagewatch.errors import StagewatchError
from stagewatch.protocol.job import EXPORTED, STOP_FAILED, Outcome, Started, TrainerJob

from ..probe.marks import mark, progress
from . import phases
from .checkpoint.kept_tokenizer import exported_files
from .checkpoint.reading import read_weights
from .checkpoint.restoring import restore
from .checkpoint.writing import CheckpointWriter
from .data.corpus import Corpus
from .data.cursors import fingerprint, go_on
from .devices import peak_flops, peak_memory
from .huggingface.destination import export_folder
from .huggingface.export import write_model
from .huggingface.tokenizer_files import Files
from .records import Records
from .snapshots.store import Snapshots
from .stopping import CANNOT_WAIT, StopRequests
from .topology import join
from .trainer import DivergedError, StepResult, Trainer

_MOST_DATA_WARNINGS = 10
"""A blend may have thousands of sources."""


class Agreement(NamedTuple):
    """What all ranks know at a step's end: the largest of each rank's own values."""

    stop_asked: int
    out_of_time: int
    memory_bytes: int
    data_microseconds: int


def run_job(
    job: TrainerJob, corpus: Corpus, tokenizer: Files, records: Records, requests: StopRequests
) -> None:
    with join(job.trainer.parallel) as topology:
        mark(stage=topology.pipeline.rank)
        trainer = Trainer(job.trainer, corpus, topology)
        writer = CheckpointWriter(Path(job.checkpoint_dir), topology, records, tokenizer)
        snapshots = Snapshots(job, topology, records)
        outcome = Attempt(trainer, writer, snapshots, records, requests).run(job)
        folder = export_folder(job) if outcome.result == "completed" else None
        if not folder:
            unsaved = f", without a new checkpoint: {outcome.unsaved}" if outcome.unsaved else ""
            records.announce(outcome, outcome.message + unsaved)
    # The other ranks leave first, so that none waits in a call.
    if folder and topology.rank == 0:
        # An attempt that found the training finished has saved nothing itself.
        saved = [writer.folder_of(trainer.done.step), *map(Path, job.resume_from)]
        _export(next(path for path in saved if path.is_dir()), folder, records)
        records.announce(outcome, outcome.message)


def _export(checkpoint: Path, folder: Path, records: Records) -> None:
    phases.enter("export")
    try:
        trainer, weights = read_weights(checkpoint)
        progress()
        write_model(trainer, weights, exported_files(checkpoint, records.warn), folder)
    except StagewatchError as error:
        raise StagewatchError(
            f"training has finished and is saved in {checkpoint}, but its export failed: {error}. "
            "Resume the run to try again, with another trainer.export if need be"
        ) from error
    records.inform(EXPORTED, f"exported the model to {folder}", path=str(folder))


class Attempt:
    def __init__(
        self,
        trainer: Trainer,
        writer: CheckpointWriter,
        snapshots: Snapshots,
        records: Records,
        requests: StopRequests,
    ) -> None:
        self._trainer, self._writer, self._snapshots = trainer, writer, snapshots
        trainer.before_update = snapshots.wait
        self._records, self._requests = records, requests
        self._spec = trainer.spec
        self._last_shape: tuple[int, int, int] | None = None
        self._peak_flops = peak_flops(trainer.topology.device, trainer.dtype)

    def run(self, job: TrainerJob) -> Outcome:
        self._load(job)
        try:
            outcome = self._train()
        except DivergedError:
            self._writer.wait()  # the last good state may still be on its way to the disk
            raise
        phases.enter("save")
        problem = self._writer.wait()
        if problem and outcome.result == "completed":
            raise StagewatchError(
                f"training reached its end at step {self._trainer.done.step}, but the result was "
                f"not saved: {problem}. Make room, then resume from the last checkpoint"
            )
        outcome.unsaved = problem
        return outcome

    def _load(self, job: TrainerJob) -> None:
        trainer, records = self._trainer, self._records
        phases.enter("load")
        fingerprints = self._fingerprints()
        snapshot = self._snapshots.restore(trainer.pieces_to_load(False), fingerprints)
        if snapshot:
            trainer.resume(snapshot, weights_only=False)
        elif job.resume_from:
            pieces = trainer.pieces_to_load(job.weights_only)
            trainer.resume(restore(job, pieces, trainer.topology, records), job.weights_only)
        else:
            trainer.initialise()
        self._go_on(fingerprints)
        end = totals(self._spec, trainer.done)
        dtype = str(trainer.dtype).removeprefix("torch.")
        records.announce(
            Started(
                step=trainer.done.step,
                total_steps=end.step if end else None,
                periods=trainer.periods,
                from_snapshot=snapshot is not None,
            ),
            f"starting at step {trainer.done.step + 1} on {self._spec.parallel.ranks} "
            f"{trainer.topology.device.type} rank(s) in {dtype}",
        )
        for message in trainer.corpus.warnings[:_MOST_DATA_WARNINGS]:
            records.warn("data_warning", message)
        if self._spec.validation.recurs and not trainer.corpus.validation_size:
            records.warn(
                "no_validation",
                "the validation split holds no whole sample, so there will be no val_loss; "
                "give it a larger share in data.split, or set validation.every to 0",
            )

    def _go_on(self, fingerprints: list[str]) -> None:
        """Carry the data and the rate on into these settings, and say what has changed."""
        trainer, before = self._trainer, self._trainer.periods
        done, sources, changed = trainer.done, trainer.corpus.sources, list[str]()
        trainer.periods = go_on(before, self._spec, done, sources, fingerprints, changed.append)
        trainer.corpus.follow(now := trainer.periods[-1])
        if changed:
            others = f"; so do {len(changed) - 1:,} other sources" * (len(changed) > 1)
            self._records.warn("data_changed", changed[0] + others)
        if before and (message := describe_change(before[-1], now, done)):
            self._records.inform("settings_changed", message)
        if finished(self._spec, self._trainer.done):
            self._records.warn(
                "nothing_to_train",
                f"the checkpoint of step {done.step} has reached the stop rule already; "
                "to train further, raise `stop` or set checkpoint.init.weights_only",
            )

    def _fingerprints(self) -> list[str]:
        """Of the data's sources, which the ranks share out: a blend may have thousands."""
        topology, sources = self._trainer.topology, self._trainer.corpus.sources
        own = {}
        for number in range(topology.rank, len(sources), self._spec.parallel.ranks):
            own[number] = fingerprint(sources[number])
            progress()
        found = {number: mark for share in topology.gather(own) for number, mark in share.items()}
        return [found[number] for number in range(len(sources))]

    def _train(self) -> Outcome:
        trainer, spec, owed = self._trainer, self._spec, self._snapshots.owes_save
        while not finished(spec, trainer.done):
            step = trainer.periods[-1].step_after(trainer.done)
            self._mark(step)
            began = time.perf_counter()
            result = trainer.train(step)
            agreed = self._agree(result)
            self._report(step, result, time.perf_counter() - began, agreed)

            last = finished(spec, trainer.done)
            early = None if last else self._early_outcome(agreed)
            now = step.number, trainer.done.tokens - step.tokens, trainer.done.tokens
            if spec.validation.recurs and (last or spec.validation.is_due(*now)):
                self._validate()
            kept = spec.checkpoint.keep_every and step.number % spec.checkpoint.keep_every == 0
            if last or early or kept or owed or spec.checkpoint.is_due(*now):
                phases.enter("save")
                self._writer.save(*trainer.state())
                owed = False
            if not (last or early) and self._snapshots.is_due(step.number):
                self._snapshots.take(trainer.manifest())
            if early and not self._puts_off_stop(agreed):
                return early
        return Outcome(result="completed", message=f"finished at step {trainer.done.step}")

    def _mark(self, step: Step) -> None:
        """A new shape may take far longer than the steps before it, and the watchdog must know."""
        shape = step.seq_len, step.folds, step.microbatches
        if shape == self._last_shape:
            phase = "train"
        else:
            phase = "compile" if self._spec.model.compile else "new_shape"
        self._last_shape = shape
        phases.enter(phase, step.number, work=self._flops(step))

    def _flops(self, step: Step) -> int:
        return step.tokens * flops_per_token(self._trainer.arch, step.seq_len)

    def _agree(self, result: StepResult) -> Agreement:
        device = self._trainer.topology.device
        asked, out_of_time = self._requests.asked(), self._requests.out_of_time()
        own = Agreement(asked, out_of_time, peak_memory(device), round(result.data_seconds * 1e6))
        values = torch.tensor(own, device=device)
        dist.all_reduce(values, op=dist.ReduceOp.MAX)
        return Agreement(*values.tolist())

    def _early_outcome(self, agreed: Agreement) -> Outcome | None:
        step = self._trainer.done.step
        if agreed.stop_asked:
            return Outcome(result="stopped", message=f"stopped on request at step {step}")
        if agreed.out_of_time:
            message = f"reached stop.minutes ({self._spec.stop.minutes:g}) at step {step}"
            return Outcome(result="time_limit", message=message)
        return None

    def _puts_off_stop(self, agreed: Agreement) -> bool:
        """A stop that can wait must not cost the steps since the last checkpoint."""
        can_wait = agreed.stop_asked != CANNOT_WAIT and not agreed.out_of_time
        if not (can_wait and (problem := self._writer.wait())):
            return False
        self._requests.failed = agreed.stop_asked
        message = f"step {self._trainer.done.step} was not saved, so training goes on: {problem}"
        self._records.warn(STOP_FAILED, message, request=agreed.stop_asked)
        return True

    def _validate(self) -> None:
        if self._trainer.corpus.validation_size:
            # Compiled operations are compiled again for evaluation.
            phases.enter("compile" if self._spec.model.compile else "validation")
            step, loss = self._trainer.done.step, self._trainer.validate()
            self._records.metrics(step, {"val_loss": loss}, f"step {step}  val_loss {loss:.4f}")

    def _report(self, step: Step, result: StepResult, seconds: float, agreed: Agreement) -> None:
        trainer = self._trainer
        values = {
            **({} if result.loss is None else {"loss": result.loss}),
            "lr": step.lr,
            "seq_len": step.seq_len,
            "batch_size": step.batch_size,
            "samples": trainer.done.samples,
            "tokens": trainer.done.tokens,
            "step_seconds": seconds,
            "tokens_per_second": step.tokens / seconds,
            "data_wait_seconds": agreed.data_microseconds / 1e6,
            "memory_bytes": agreed.memory_bytes,
            **result.routing,
        }
        if self._peak_flops:
            possible = seconds * self._peak_flops * self._spec.parallel.ranks
            values["mfu"] = self._flops(step) / possible
        norm = "overflow, skipped"
        if result.grad_norm is not None:
            values["grad_norm"], norm = result.grad_norm, f"grad_norm {result.grad_norm:.3f}"
        if trainer.loss_scale:
            values["loss_scale"] = trainer.loss_scale.value
            values["skipped_steps"] = trainer.loss_scale.skipped
        loss = "no trained token" if result.loss is None else f"loss {result.loss:.4f}"
        line = (
            f"step {step.number}  {loss}  {norm}  lr {step.lr:.2e}  "
            f"length {step.seq_len}  batch {step.batch_size}  {step.tokens / seconds:,.0f} tokens/s"
        )
        self._records.metrics(step.number, values, line)
        if collapses := dict(trainer.expert_load.new_collapses()):
            first, *others = collapses.values()
            more = f"; so it is in {len(others)} more of the layers" * bool(others)
            message = (
                f"routing has collapsed: {first}{more}. A higher model.router_loss evens it out"
            )
            self._records.warn("routing_collapsed", message, step=step.number, layers=[*collapses])
