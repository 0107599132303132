"""Rank lists, durations and other people's text, as they are shown."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Controls but tab and newline, marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


def printable(text: str) -> str:
    """The text without colour codes, and with whatever could drive a terminal spelled out."""
    plain = COLOUR_CODE.sub("", text)
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], plain)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def code_spans(text: str) -> list[tuple[str, bool]]:
    """The pieces of a sentence, each with whether it stood in backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_CODE_SPAN.split(text)) if piece]


def ranges(numbers: Iterable[int], limit: int = 6) -> str:
    """Such as `0-3, 7, 8-64 every 8`. What follows `limit` pieces is only counted."""
    runs = list(_runs(sorted(set(numbers))))
    text = ", ".join(_spell(run) for run in runs[:limit])
    rest = sum(len(run) for run in runs[limit:])
    return f"{text} and {rest:,} more" if rest else text


def named(noun: str, numbers: Iterable[int], limit: int = 6) -> str:
    """Such as `rank 2` or `stages 0-3`."""
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {ranges(distinct, limit)}"


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "an unknown time"
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def _runs(ordered: Sequence[int]) -> Iterator[range]:
    start = 0
    while start < len(ordered):
        end = start + 1
        stride = ordered[end] - ordered[start] if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == stride:
            end += 1
        if end - start < (3 if stride == 1 else 5):
            end, stride = start + 1, 1
        yield range(ordered[start], ordered[end - 1] + 1, stride)
        start = end


def _spell(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}" + (f" every {run.step}" if run.step > 1 else "")
