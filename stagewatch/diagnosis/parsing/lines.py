"""Takes off what launchers, shells and chats put before each line, and keeps what it says.

Every pattern here and in the readers is anchored or bounded, so that garbage costs linear time.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_RANK = re.compile(r"\[rank ?(\d{1,6})\]: ?")
_GLUED = re.compile(r"(?<=[a-z]\.)(?=\[rank\d{1,6}\]:)")
_PREFIX = re.compile(
    r"> ?"  # a quotation
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]{0,17}\]?:? "
    r"| {0,5}(?P<srun>\d{1,6}):(?: |$)"
    r"|\[(?:default|\d{1,6},)(?P<launcher>\d{1,6})\](?:<std(?:out|err)>)?: ?"  # torchrun, mpirun
    r"|(?P<pdsh>(?:[a-z]|[A-Z][\w-]{0,60}\d|\d{1,3}\.\d)[\w.-]{0,120}):(?: |$)"
    r"|\[pod/(?P<pod>[\w.-]{1,120})/[\w.-]{1,120}\] "
    r"|(?P<compose>[a-z][\w.-]{0,120}) {1,40}\| "
)
_RANK_HEADING = re.compile(
    r"[\W_]{0,30}"
    r"(?:(?:py-spy|dump|stack|trace|of|for|from|on|global|here is|this is|and)\W{1,3}){0,5}"
    r"rank[\W_]{0,3}(\d{1,6})(?:\.\w{1,4}|\W{1,3}(?:pid|on|host|node)\b.{0,60}| ?\(.{0,60}\)"
    r"| [a-z ]{1,30}:)?[\W_]{0,30}",
    re.IGNORECASE,
)
_HOST_HEADING = re.compile(
    r"[\W_]{0,30}((?:node|host)[ _-]?[\w.-]{0,60}\d[\w.-]{0,60})[\W_]{0,30}", re.IGNORECASE
)
_COUNT_HEADING = re.compile(
    r"\W{0,30}(?:the other )?(\d{1,4}) (?:other )?"
    r"(?:(?:process(?:es)?|procs?|ranks?|gpus?|of them) )?"
    r"(?:(?:are|is|were|stuck|waiting|hang) ){0,2}(?:in|at|here)\W{0,30}",
    re.IGNORECASE,
)
MOST_PREFIXES = 5
LONGEST_PREFIX = 300


class Label(NamedTuple):
    """Whose line it is."""

    rank: int | None = None
    task: int | None = None
    """A Slurm task or a local rank, which may or may not be the global rank."""
    host: str | None = None


class Heading(NamedTuple):
    """What a line of prose says of the stack below it."""

    rank: int | None = None
    host: str | None = None
    processes: int | None = None


def labelled_lines(text: str) -> Iterator[tuple[Label, str]]:
    plain = _COLOUR.sub("", text).replace("\ufeff", "").replace("\xa0", " ")
    return map(_split, _GLUED.sub("\n", plain).splitlines())


def _split(line: str) -> tuple[Label, str]:
    task, host, start = None, None, 0
    for _ in range(MOST_PREFIXES):
        if not (prefix := _PREFIX.match(line, start)):
            break
        start = prefix.end()
        if number := prefix["srun"] or prefix["launcher"]:
            # Where torchrun runs under srun, the task stands for the node.
            host = host or (None if task is None else f"task {task}")
            task = int(number)
        host = host or prefix["pdsh"] or prefix["pod"] or prefix["compose"]
    if ranked := _RANK.search(line, start, start + LONGEST_PREFIX):
        return Label(int(ranked[1]), task, host), line[ranked.end() :].rstrip()
    return Label(None, task, host), line[start:].rstrip()


def read_heading(line: str) -> Heading | None:
    if rank := _RANK_HEADING.fullmatch(line):
        return Heading(rank=int(rank[1]))
    if host := _HOST_HEADING.fullmatch(line):
        return Heading(host=host[1])
    if count := _COUNT_HEADING.fullmatch(line):
        return Heading(processes=int(count[1]))
    return None
