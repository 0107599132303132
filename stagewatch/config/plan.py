"""Sizes a run before any GPU is spent. It reads no data, and needs no torch."""

from contextlib import suppress

from pydantic import BaseModel, ConfigDict, Field

from stagewatch.errors import StagewatchError

from . import hub
from .architecture import architecture
from .curriculum import length_at
from .defaults import with_defaults
from .gpus import GpuModel
from .layout import bubble, stage_layers
from .memory import STATE_BYTES, Memory, memory_by_rank
from .parameters import parameter_count
from .planning.advice import (
    balance_warnings,
    export_warnings,
    layout_warnings,
    router_warnings,
    schedule_warnings,
)
from .planning.fit import room, size_warnings
from .planning.search import Layout, search_layouts
from .progress import next_step, totals
from .spec import CurriculumSpec, RunSpec, Schedule, StopSpec, TrainerSpec
from .step_sizes import Counters, StepSizes, counters_at
from .weights import weight_at

CURVE_POINTS = 200
_OPEN_ENDED_STEPS = 1000


class Curves(BaseModel):
    """Values at the same steps: every step of a short run, and a selection of a long one's."""

    steps: list[int] = Field(default_factory=list)
    seq_len: list[int] = Field(default_factory=list)
    batch_size: list[int] = Field(default_factory=list)
    lr: list[float] = Field(default_factory=list)
    shares: dict[str, list[float]] = Field(default_factory=dict)
    """Of each source whose weight changes, by its path."""


class Plan(BaseModel):
    """What cannot be known is null or empty: for a script, all but `ranks`."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    parameters: int | None = None
    active_parameters: int | None = None
    """Those that a token goes through: fewer, where there are experts."""
    ranks: int
    steps: int | None = None
    samples: int | None = None
    tokens: int | None = None
    schedule: Schedule | None = None
    layers_per_stage: list[int] = Field(default_factory=list)
    microbatches: int | None = None
    """On each data rank, at the full batch."""
    bubble: float | None = None
    """The share of a step that a rank idles, at the full batch."""
    memory: list[Memory] = Field(default_factory=list)
    """One entry for each pipeline rank."""
    checkpoint_bytes: int | None = None
    snapshot_bytes: int | None = None
    """Of host memory, for all ranks together."""
    curves: Curves = Curves()
    warnings: list[str] = Field(default_factory=list)


class GpuPlan(Plan):
    gpu: str
    room_bytes: int
    """The largest peak that counts as fitting."""
    fits: bool
    """Whether the spec's own layout does."""
    layouts: list[Layout] | None = None


def plan(spec: RunSpec, *, download: bool = False) -> Plan:
    """The spec comes from `parse_spec`. `download` allows fetching a config or a tokenizer."""
    if spec.script:
        return Plan(ranks=spec.ranks)
    assert spec.trainer
    trainer, is_sized, warnings = _best_known(spec.trainer, download)
    result = Plan(ranks=trainer.parallel.ranks, schedule=trainer.parallel.schedule_name)
    assert trainer.batch.global_
    microbatches = trainer.batch.global_ // (trainer.batch.micro * trainer.parallel.data)
    result.microbatches, result.bubble = microbatches, bubble(trainer.parallel, microbatches)
    if trainer.model.seq_len:
        if end := totals(trainer):
            result.steps, result.samples, result.tokens = end.step, end.samples, end.tokens
        result.curves = _curves(trainer, end)
        warnings += schedule_warnings(trainer)
    warnings += layout_warnings(trainer, microbatches)
    if is_sized:
        arch = architecture(trainer.model)
        result.parameters = parameter_count(arch)
        result.active_parameters = parameter_count(arch, active=True)
        result.layers_per_stage = [len(s) for s in stage_layers(arch, trainer.parallel.stages)]
        result.memory = list(memory_by_rank(trainer, arch))
        result.checkpoint_bytes = STATE_BYTES * result.parameters
        if trainer.checkpoint.snapshot_every:
            result.snapshot_bytes = 2 * result.checkpoint_bytes
        warnings += [*balance_warnings(trainer, arch), *export_warnings(trainer)]
        warnings += router_warnings(arch)
        warnings += size_warnings(max(rank.total for rank in result.memory))
    if trainer.checkpoint.init and not trainer.checkpoint.init.weights_only:
        warnings.append("Counts start at step 0, and so include what checkpoint.init has done.")
    result.warnings = warnings
    return result


def plan_on(spec: RunSpec, gpu: GpuModel, gpus: int | None, *, download: bool = False) -> GpuPlan:
    """With a number of `gpus`, it also searches for the best layouts on so many."""
    if not spec.trainer:
        raise StagewatchError("a script's memory is unknown; --gpu needs a spec with a trainer")
    trainer, is_sized, reasons = _best_known(spec.trainer, download)
    if not is_sized:
        raise StagewatchError(f"cannot tell what fits on {gpu.name}. {reasons[0]}")
    own = plan(spec)
    return GpuPlan(
        **dict(own),
        gpu=gpu.name,
        room_bytes=room(gpu),
        fits=all(rank.total <= room(gpu) for rank in own.memory),
        layouts=search_layouts(trainer, gpu, gpus) if gpus else None,
    )


def peak_memory(trainer: TrainerSpec) -> int | None:
    """Of the fullest rank, if the model's size can be known here."""
    try:
        trainer, is_sized, _ = _best_known(trainer, download=False)
    except StagewatchError:
        return None
    if not is_sized:
        return None
    return max(rank.total for rank in memory_by_rank(trainer, architecture(trainer.model)))


def curriculum_curve(curriculum: CurriculumSpec) -> Curves:
    """The positions and lengths of a curriculum on its own, which has its `end`."""
    steps = _spread(_last_change(curriculum) * 5 // 4 + 1, CURVE_POINTS)
    return Curves(steps=steps, seq_len=[length_at(curriculum, step) for step in steps])


def check_files(spec: RunSpec, *, download: bool = False) -> None:
    """Refuses what `plan` would, for the pretrained config and the tokenizer that can be had here.

    A run that starts from a checkpoint has its tokenizer there.
    """
    if spec.trainer and not spec.trainer.checkpoint.init:
        _best_known(spec.trainer, download)


def _best_known(trainer: TrainerSpec, download: bool) -> tuple[TrainerSpec, bool, list[str]]:
    """The trainer as complete as it can be here, whether its model has a size, and why not."""
    try:
        return _completed(trainer, download), True, []
    except hub.UnavailableError as error:
        reason = str(error)
    try:
        model = hub.with_config(trainer.model, download=False)
    except hub.UnavailableError:
        return trainer, False, [f"The model's size is unknown and unchecked: {reason}."]
    trainer = with_defaults(trainer.model_copy(update={"model": model}))
    if model.vocab_size:
        return trainer, True, [f"The tokenizer is not checked against the model: {reason}."]
    return trainer, False, [f"The model's size is unknown without model.vocab_size: {reason}."]


def _completed(trainer: TrainerSpec, download: bool) -> TrainerSpec:
    try:
        trainer = hub.complete(trainer, download=False)
    except hub.NotFetchedError:
        if not (download and hub.hub_answers()):
            raise
        trainer = hub.complete(trainer)
    if (own := trainer.model.pretrained) and trainer.data.tokenizer == own:
        with suppress(hub.UnavailableError):
            hub.require_room(trainer.model, own, hub.vocabulary_size(own, download=False))
    return trainer


def _curves(trainer: TrainerSpec, end: Counters | None) -> Curves:
    sizes, optimizer = StepSizes.of(trainer), trainer.optimizer
    # The ramps often fill a sliver of a long run, so they get points of their own.
    ramps = []
    marks = [(optimizer.warmup_unit or optimizer.unit, optimizer.warmup)]
    if sizes.curriculum:
        marks.append(
            ("tokens" if sizes.grows_by_tokens else "steps", _last_change(sizes.curriculum))
        )
    marks += [("samples", sizes.rampup.samples)] if sizes.rampup else []
    marks += [("samples", sizes.schedule[-1][0])] if sizes.schedule else []
    for unit, count in marks:
        if count:
            ramps.append(counters_at(sizes, StopSpec(**{unit: count}), Counters()).step + 1)
    last = end.step if end else max(_OPEN_ENDED_STEPS, 2 * max(ramps, default=0))
    chosen = {step for ramp in ramps for step in _spread(min(ramp, last), CURVE_POINTS // 4)}
    wanted = sorted(chosen.union(_spread(last, CURVE_POINTS)), reverse=True)

    curves = Curves()
    for span in sizes.spans(StopSpec(steps=last), Counters()):
        while wanted and wanted[-1] <= span.before.step + span.steps:
            done = span.after(wanted.pop() - 1 - span.before.step)
            step = next_step(trainer, done)
            curves.steps.append(step.number)
            curves.seq_len.append(step.seq_len)
            curves.batch_size.append(step.batch_size)
            curves.lr.append(step.lr)
            for path, share in _changing_shares(trainer, done.samples).items():
                curves.shares.setdefault(path, []).append(share)
    return curves


def _changing_shares(trainer: TrainerSpec, samples: int) -> dict[str, float]:
    sources = trainer.data.sources
    if not (changing := [source for source in sources if isinstance(source.weight, tuple)]):
        return {}
    total = sum(weight_at(source.weight, samples) for source in sources)
    return {source.path: weight_at(source.weight, samples) / total for source in changing}


def _last_change(curriculum: CurriculumSpec) -> int:
    return curriculum.steps or curriculum.tokens or max(curriculum.until or (), default=0) + 1


def _spread(last: int, points: int) -> list[int]:
    """At most `points` steps, evenly from 1 to `last`."""
    return sorted({1 + (last - 1) * index // (points - 1) for index in range(points)})
