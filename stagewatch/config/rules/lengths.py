"""Rules for a curriculum, and for every sequence length that a run will meet."""

from collections.abc import Iterator
from itertools import pairwise

from ..curriculum import length_changes, position_text
from ..problems import Problem, shown
from ..spec import CurriculumSpec, TrainerSpec

MAX_LENGTHS = 2**15


def curriculum_problems(curriculum: CurriculumSpec, prefix: str = "") -> Iterator[Problem]:
    """What is wrong with the schedule itself. `prefix` is where it stands in the spec."""
    discrete = curriculum.type == "discrete"
    ramp_keys = "start", "tokens" if curriculum.tokens else "steps"
    list_keys = "lengths", "until"
    needed = list_keys if discrete else ramp_keys
    unused = ("start", "steps", "tokens", "end") if discrete else list_keys
    kind = f"a {curriculum.type} curriculum"
    misplaced = [
        Problem(prefix + key, f"is missing; {kind} needs {' and '.join(needed)}")
        for key in needed
        if getattr(curriculum, key) is None
    ] + [
        Problem(prefix + key, f"has no meaning in {kind}; remove it, or change the type")
        for key in unused
        if getattr(curriculum, key) is not None
    ]
    if curriculum.type != "root" and curriculum.degree != 2:
        misplaced.append(Problem(prefix + "degree", f"has no meaning in {kind}; use type: root"))
    if curriculum.steps and curriculum.tokens and not discrete:
        misplaced.append(Problem(prefix + "tokens", "stands in place of steps; remove one of them"))
    if curriculum.stored:
        misplaced.append(Problem(prefix + "stored", "has a meaning only in a run; remove it"))
    yield from misplaced or (_list_problems if discrete else _ramp_problems)(curriculum, prefix)


def _list_problems(curriculum: CurriculumSpec, prefix: str) -> Iterator[Problem]:
    lengths, until = curriculum.lengths or (), curriculum.until or ()
    if not 0 < len(lengths) <= MAX_LENGTHS:
        yield Problem(prefix + "lengths", f"has {len(lengths)} items; give 1 to {MAX_LENGTHS:,}")
    elif len(until) != len(lengths) - 1:
        yield Problem(
            prefix + "until",
            f"has {len(until)} steps for {len(lengths)} lengths; give {len(lengths) - 1}, "
            "since the last length holds to the end",
        )
    elif any(first >= second for first, second in pairwise(until)):
        yield Problem(
            prefix + "until",
            f"is {shown(list(until))}, but must rise; count each step from the start of the run",
        )


def _ramp_problems(curriculum: CurriculumSpec, prefix: str) -> Iterator[Problem]:
    start, end = curriculum.start, curriculum.end
    if not (start and end):
        return
    if start > end:
        yield Problem(prefix + "start", f"is {start}, above the curriculum's end, {end}; lower it")
    elif (count := (end - start) // curriculum.multiple) > MAX_LENGTHS:
        yield Problem(
            prefix + "multiple",
            f"is {curriculum.multiple}, which gives {count:,} lengths, and the limit is "
            f"{MAX_LENGTHS:,}; raise it to {-((start - end) // (8 * MAX_LENGTHS)) * 8}",
        )


def length_problems(trainer: TrainerSpec, seq_len: int) -> Iterator[Problem]:
    """The curriculum has passed `curriculum_problems`."""
    sequence, curriculum = trainer.parallel.sequence, trainer.curriculum
    if seq_len % sequence:
        yield Problem(
            "trainer.model.seq_len",
            f"model.seq_len is {seq_len}, which parallel.sequence, {sequence}, does not divide; "
            f"use {seq_len + -seq_len % sequence}",
        )
    if not isinstance(curriculum, CurriculumSpec):
        return
    longest = curriculum.end or max(curriculum.lengths or ())
    if longest > seq_len:
        key = "end" if curriculum.end else "lengths"
        yield Problem(
            f"trainer.curriculum.{key}",
            f"the curriculum reaches a length of {longest}, but model.seq_len is {seq_len}; "
            f"lower curriculum.{key} to {seq_len}, or raise model.seq_len",
        )
    elif sequence > 1:
        yield from _unsplittable(curriculum, sequence)


def _unsplittable(curriculum: CurriculumSpec, sequence: int) -> Iterator[Problem]:
    for position, length in length_changes(curriculum):
        if length % sequence:
            ramp_key = "end" if length == curriculum.end else "multiple"
            key = "lengths" if curriculum.type == "discrete" else ramp_key
            yield Problem(
                f"trainer.curriculum.{key}",
                f"{position_text(curriculum, position)} has a length of {length}, which "
                f"parallel.sequence, {sequence}, does not divide; make curriculum.{key} a "
                f"multiple of {sequence}",
            )
            return
