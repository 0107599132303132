"""Rules for the model's dimensions, and for how a layout splits them."""

from collections.abc import Iterator

from ..architecture import Architecture
from ..problems import Problem
from ..spec import ModelSpec, ParallelSpec, TrainerSpec

MAX_RANKS = 2**20
_EXAMPLES = {"layers": 4, "hidden": 64, "heads": 4, "seq_len": 64}


def missing_dimensions(model: ModelSpec) -> Iterator[Problem]:
    for key, example in _EXAMPLES.items():
        if not model.pretrained and getattr(model, key) is None:
            yield Problem(
                f"trainer.model.{key}",
                f"is missing; add it (`{key}: {example}`, say), or name a model.pretrained",
            )


def dimension_problems(arch: Architecture) -> Iterator[Problem]:
    if arch.hidden % arch.heads:
        yield Problem(
            "trainer.model.heads",
            f"model.heads is {arch.heads}, which does not divide model.hidden, {arch.hidden}; "
            f"use {_divisors_near(arch.heads, arch.hidden)} heads",
        )
    elif arch.family == "llama" and arch.head_size % 2:
        yield Problem(
            "trainer.model.heads",
            f"rotary positions need an even head size, but model.hidden / model.heads is "
            f"{arch.hidden} / {arch.heads} = {arch.head_size}; "
            f"set model.hidden to {arch.hidden + arch.heads}",
        )
    if arch.family == "gpt2" and arch.kv_heads != arch.heads:
        yield Problem(
            "trainer.model.kv_heads",
            f"model.kv_heads is {arch.kv_heads} with {arch.heads} heads, but gpt2 has no "
            "grouped-query attention; remove it, or set model.family to llama",
        )
    elif arch.heads % arch.kv_heads:
        yield Problem(
            "trainer.model.kv_heads",
            f"model.kv_heads is {arch.kv_heads}, which does not divide model.heads, {arch.heads}; "
            f"use {_divisors_near(arch.kv_heads, arch.heads)}",
        )
    if arch.family == "gpt2" and arch.seq_len > arch.max_positions:
        yield Problem(
            "trainer.model.seq_len",
            f"model.seq_len is {arch.seq_len}, but the model has {arch.max_positions} positions; "
            f"lower it to {arch.max_positions}",
        )


def split_problems(arch: Architecture, parallel: ParallelSpec) -> Iterator[Problem]:
    if parallel.stages > arch.layers:
        virtual = parallel.stages_per_rank
        source = f" with {virtual} virtual_stages" if virtual > 1 else ""
        yield Problem(
            "trainer.parallel.pipeline",
            f"parallel.pipeline is {parallel.pipeline}{source}, which makes {parallel.stages} "
            f"stages, but model.layers is {arch.layers} and each stage needs one; "
            f"use fewer stages, or raise model.layers to {parallel.stages}",
        )
    tensor, sequence = parallel.tensor, parallel.sequence
    heads_key = "heads" if arch.heads % (tensor * sequence) else "kv_heads"
    heads = getattr(arch, heads_key)
    if heads % tensor:
        yield Problem(
            "trainer.parallel.tensor",
            f"parallel.tensor is {tensor}, which does not divide model.{heads_key}, {heads}; "
            f"use {_divisors_near(tensor, arch.kv_heads)}",
        )
    elif heads % (tensor * sequence):
        yield Problem(
            "trainer.parallel.sequence",
            f"parallel.sequence is {sequence}, which does not divide the {heads // tensor} of "
            f"model.{heads_key} on each tensor rank; "
            f"use {_divisors_near(sequence, max(1, arch.kv_heads // tensor))}",
        )
    elif arch.ffn_hidden % tensor:
        yield Problem(
            "trainer.model.ffn_hidden",
            f"model.ffn_hidden is {arch.ffn_hidden}, which parallel.tensor, {tensor}, does not "
            f"divide; raise it to {arch.ffn_hidden + -arch.ffn_hidden % tensor}",
        )


def layout_problems(trainer: TrainerSpec) -> Iterator[Problem]:
    """What is wrong with a layout whatever the model's size."""
    parallel = trainer.parallel
    if parallel.ranks > MAX_RANKS:
        yield Problem(
            "trainer.parallel",
            f"pipeline x tensor x sequence x data is {parallel.ranks:,} ranks; "
            f"lower it to at most {MAX_RANKS:,}",
        )
    if parallel.zero == 3 and trainer.model.compile:
        yield Problem(
            "trainer.model.compile",
            "ZeRO-3 gathers weights in hooks, which a compiled layer does not allow; "
            "turn model.compile off, or set parallel.zero to 2",
        )
    if parallel.pipeline == 1:
        return
    if parallel.zero > 1:
        yield Problem(
            "trainer.parallel.zero",
            f"parallel.zero is {parallel.zero}, but parallel.pipeline is {parallel.pipeline} and "
            "only ZeRO-1 gives right gradients under a pipeline; set one of them to 1",
        )
    if parallel.round_size and parallel.round_size < parallel.pipeline:
        yield Problem(
            "trainer.parallel.round_size",
            f"parallel.round_size is {parallel.round_size}, which cannot fill a pipeline of "
            f"{parallel.pipeline}; raise it to {parallel.pipeline} or more",
        )
    yield from _schedule_problems(trainer)


def _schedule_problems(trainer: TrainerSpec) -> Iterator[Problem]:
    parallel = trainer.parallel
    schedule, virtual = parallel.schedule_name, parallel.stages_per_rank
    if schedule == "none":
        yield Problem(
            "trainer.parallel.schedule",
            f"parallel.schedule is none, but parallel.pipeline is {parallel.pipeline}; "
            "use 1f1b, gpipe, interleaved or zero_bubble",
        )
    elif schedule in ("gpipe", "1f1b") and virtual > 1:
        yield Problem(
            "trainer.parallel.virtual_stages",
            f"parallel.virtual_stages is {virtual}, but {schedule} runs one stage on each rank; "
            "remove it, or set parallel.schedule to interleaved",
        )
    elif schedule == "interleaved" and virtual == 1:
        yield Problem(
            "trainer.parallel.virtual_stages",
            "parallel.virtual_stages is 1, which leaves nothing to interleave; "
            "raise it to 2, or set parallel.schedule to 1f1b",
        )
    if schedule == "zero_bubble" and trainer.model.compile:
        yield Problem(
            "trainer.model.compile",
            "zero_bubble splits the backward pass, which a compiled layer does not allow; "
            "turn model.compile off, or set parallel.schedule to interleaved",
        )


def _divisors_near(value: int, number: int) -> str:
    """The divisors of `number` on either side of `value`, in words."""
    below = next(d for d in range(min(value, number), 0, -1) if number % d == 0)
    above = next((d for d in range(value + 1, 4 * value) if number % d == 0), None)
    return f"{below} or {above}" if above else str(below)
