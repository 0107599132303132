"""The sequence length of each step."""

import math
from bisect import bisect_left
from functools import lru_cache

from .spec import CurriculumSpec


def length_at(curriculum: CurriculumSpec, step: int) -> int:
    """The length of a step, counted from 1. The curriculum is checked, and has its `end`."""
    if curriculum.type == "discrete":
        assert curriculum.lengths
        return curriculum.lengths[bisect_left(curriculum.until or (), step)]
    start, end, steps, degree = _ramp(curriculum)
    # DeepSpeed's floating-point operations in DeepSpeed's order, so that both round alike.
    length: int = math.floor((step / steps) ** (1.0 / degree) * (end - start) + start)
    multiple = curriculum.multiple
    shortest = -(-start // multiple) * multiple
    return min(max(length - length % multiple, shortest), end)


def _next_change(curriculum: CurriculumSpec, step: int, length: int) -> int | None:
    """The first later step that may have another length. None when the length is final."""
    if curriculum.type == "discrete":
        assert curriculum.until is not None
        index = bisect_left(curriculum.until, step)
        return curriculum.until[index] + 1 if index < len(curriculum.until) else None
    start, end, steps, degree = _ramp(curriculum)
    if length == end:
        return None
    share = (length + curriculum.multiple - start) / (end - start)
    # Inverting the formula is right to within rounding, which the formula itself then settles.
    change = max(step + 1, int(steps * share**degree) - 1)
    while length_at(curriculum, change) == length:
        change += 1
    return change


@lru_cache(maxsize=8)
def length_changes(curriculum: CurriculumSpec) -> tuple[tuple[int, int], ...]:
    """Every length that the curriculum gives, as (its first step, the length)."""
    changes = []
    step: int | None = 1
    while step is not None:
        changes.append((step, length_at(curriculum, step)))
        step = _next_change(curriculum, *changes[-1])
    return tuple(changes)


def _ramp(curriculum: CurriculumSpec) -> tuple[int, int, int, float]:
    assert curriculum.start
    assert curriculum.end
    assert curriculum.steps
    degree = curriculum.degree if curriculum.type == "root" else 1
    return curriculum.start, curriculum.end, curriculum.steps, degree
