"""The layouts of a run on so many GPUs that train the same model, and fit, quickest first."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import product

from pydantic import BaseModel, ConfigDict

from ..architecture import Architecture, architecture
from ..gpus import GpuModel
from ..layout import round_size
from ..memory import memory_by_rank
from ..rules.batch import batch_problems
from ..rules.lengths import length_problems
from ..rules.parallel import expert_problems, layout_problems, split_problems
from ..spec import ParallelSpec, Schedule, TrainerSpec
from .advice import RANKS_IN_A_NODE
from .fit import room
from .speed import SpeedModel

MAX_LAYOUTS = 10
_MAX_ALIKE = 2
"""Of layouts that split the ranks in the same way, so that the list offers a real choice."""
_SCHEDULES: tuple[tuple[Schedule, int], ...] = (
    ("1f1b", 1),
    ("zero_bubble", 1),
    ("zero_bubble", 2),
    ("interleaved", 2),
    ("interleaved", 4),
)
"""With their virtual stages. GPipe has the bubble of 1f1b, and needs more memory."""


class Layout(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    set: dict[str, bool | int | str]
    """Dotted keys and their values, for `--set`."""
    peak_bytes: int
    tokens_per_second: float


def search_layouts(trainer: TrainerSpec, gpu: GpuModel, gpus: int) -> list[Layout]:
    """The trainer is complete. Memory costs most to estimate, so that is done last."""
    arch = architecture(trainer.model)
    speed = SpeedModel(arch, gpu).tokens_per_second
    found, alike = list[Layout](), Counter[tuple[int, ...]]()
    for layout in sorted(valid_layouts(trainer, arch, gpus), key=speed, reverse=True):
        axes = layout.parallel.pipeline, layout.parallel.tensor, layout.parallel.sequence
        if alike[axes] < _MAX_ALIKE and (peak := _peak_within(layout, arch, room(gpu))):
            alike[axes] += 1
            settings = _settings(layout, trainer)
            found.append(Layout(set=settings, peak_bytes=peak, tokens_per_second=speed(layout)))
            if len(found) == MAX_LAYOUTS:
                break
    return found


def valid_layouts(trainer: TrainerSpec, arch: Architecture, gpus: int) -> Iterator[TrainerSpec]:
    """Dropout's masks follow the microbatch and the shard, so with dropout those stay."""
    model, size = trainer.model, trainer.batch.global_
    assert size
    drops = model.dropout or model.attention_dropout
    micros = [trainer.batch.micro] if drops else _divisors(size)
    batches = [trainer.batch.model_copy(update={"micro": micro}) for micro in micros]
    models = [model.model_copy(update={"recompute": choice}) for choice in (False, True)]
    for axes in _axes(trainer, arch, gpus):
        split = trainer.model_copy(update={"parallel": axes})
        usable = [
            batch
            for batch in batches
            if not size % (batch.micro * axes.data)
            and not any(batch_problems(split.model_copy(update={"batch": batch})))
        ]
        variants = _variants(split, arch) if usable else ()
        for parallel, batch, changed in product(variants, usable, models):
            yield split.model_copy(update={"parallel": parallel, "batch": batch, "model": changed})


def _axes(trainer: TrainerSpec, arch: Architecture, gpus: int) -> Iterator[ParallelSpec]:
    """Tensor and sequence groups must each lie inside a node."""
    model, own = trainer.model, trainer.parallel
    inside = _divisors(min(gpus, RANKS_IN_A_NODE))
    tensors = [own.tensor] if model.attention_dropout else inside
    sequences = [own.sequence] if model.dropout or model.attention_dropout else inside
    largest = max(RANKS_IN_A_NODE, min(tensors) * min(sequences))
    for sequence in sequences:
        split = trainer.model_copy(update={"parallel": ParallelSpec(sequence=sequence)})
        if any(length_problems(split, arch.seq_len)):
            continue
        for tensor, pipeline in product(tensors, _divisors(gpus)):
            data, rest = divmod(gpus, pipeline * tensor * sequence)
            if not rest and tensor * sequence <= largest and pipeline <= arch.layers:
                kept = own.round_size if (own.round_size or 0) >= pipeline else None
                yield ParallelSpec(
                    pipeline=pipeline, tensor=tensor, sequence=sequence, data=data, round_size=kept
                )


def _variants(trainer: TrainerSpec, arch: Architecture) -> Iterator[ParallelSpec]:
    axes = trainer.parallel
    replicas = axes.data * axes.sequence
    schedules = _SCHEDULES if axes.pipeline > 1 else (("none", 1),)
    stages = (1, 2, 3) if replicas > 1 else (1,)
    spreads = _divisors(math.gcd(arch.experts or 1, replicas))
    for (schedule, virtual), zero, expert in product(schedules, stages, spreads):
        parallel = axes.model_copy(
            update={"schedule": schedule, "virtual_stages": virtual, "zero": zero, "expert": expert}
        )
        if (
            not any(layout_problems(trainer.model_copy(update={"parallel": parallel})))
            and not any(split_problems(arch, parallel))
            and not any(expert_problems(arch, parallel))
        ):
            yield parallel


def _peak_within(trainer: TrainerSpec, arch: Architecture, limit: int) -> int | None:
    peak = 0
    for memory in memory_by_rank(trainer, arch):
        if (peak := max(peak, memory.total)) > limit:
            return None
    return peak


def _settings(layout: TrainerSpec, given: TrainerSpec) -> dict[str, bool | int | str]:
    """The global batch is among them, since its default follows the layout."""
    parallel = layout.parallel.model_dump(exclude={"round_size"})
    if given.parallel.round_size:
        parallel["round_size"] = round_size(layout.parallel)
    assert layout.batch.global_
    return {f"trainer.parallel.{key}": value for key, value in parallel.items()} | {
        "trainer.batch.micro": layout.batch.micro,
        "trainer.batch.global": layout.batch.global_,
        "trainer.model.recompute": layout.model.recompute,
    }


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})
