"""What people type above a stack to say whose it is."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

_SPAN = r"\d{1,6}(?: ?(?:-|–|~|\.\.|to|through) ?\d{1,6})?"
_LIST = rf"{_SPAN}(?:(?:, ?|,? and | ?[/&] ?)(?:rank ?)?{_SPAN}){{0,40}}"
_WHO = re.compile(
    r"(?<![a-z])(?:(?P<local>local[ _-]?ranks?|tp(?:[ _]?rank)?|gpus?|cuda|device|workers?)"
    rf"|(?<!node[ _-])ranks?)[\W_]{{0,3}}(?P<numbers>{_LIST})",
    re.IGNORECASE,
)
_BEFORE = re.compile(
    r"[\W_]{0,30}(?:(?:py-spy|dumps?|stacks?|(?:stack|back)?traces?|traceback|output|call|log|of"
    r"|for|from|on|in|global|here|this|is|are|and|the|process|main|thread)\W{1,3}){0,7}",
    re.IGNORECASE,
)
_AFTER = re.compile(
    r"(?:[._]\w{1,20}){0,2}(?:\W{1,3}(?:pid|on|host|node|stack|trace|dump|py-spy)\w{0,9}\b.{0,60}"
    r"| ?\(.{0,60}\)| [-–—] .{0,60})?[\W_]{0,30}",
    re.IGNORECASE,
)
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error:")
_NODE = r"(?:node|host|machine|server)[ _-]?[\w.-]{0,60}\d[\w-]{0,60}"
_HOST = re.compile(rf"[\W_]{{0,30}}(?:on )?({_NODE})(?:\.[\w.-]{{1,60}})?[\W_]{{0,30}}", re.I)
_HOST_IN_PATH = re.compile(rf"(?:^|[/_])({_NODE}?)(?=[/.]|[_-](?:rank|pid)|$)", re.IGNORECASE)
_COUNT = re.compile(
    r"\W{0,30}(?:(?:all )?the other )?(\d{1,4}) (?:other )?"
    r"(?:(?:process(?:es)?|procs?|ranks?|gpus?|of them) )?"
    r"(?:(?:are|is|were|stuck|waiting|hang) ){0,2}(?:in|at|here)\W{0,30}",
    re.IGNORECASE,
)
_OTHERS = re.compile(
    r"\W{0,30}(?:[a-z]{1,9} ){0,3}(?:(?:other|remaining) (?:\w{1,9} )?(?:ranks|processes|gpus)"
    r"|other workers|others|every other \w{1,9}|every(?:one|body) else|the rest)"
    r"(?:[a-z ]{0,40}:)?\W{0,30}",
    re.IGNORECASE,
)
_RANK_IN_NAME = re.compile(
    r"(?<![a-z])(?<!local[_-])(?<!node[_-])(?<!lora[_-])rank[ _.=-]?(\d{1,6})(?!\d)", re.IGNORECASE
)
LONGEST_HEADING = 160
MOST_LISTED = 16_384


class Heading(NamedTuple):
    ranks: tuple[int, ...] = ()
    local: bool = False
    """The numbers count GPUs or the ranks of a group, and so may not be the global ranks."""
    host: str | None = None
    processes: int | None = None


def read_heading(line: str) -> Heading | None:
    if len(line) > LONGEST_HEADING:
        return None
    if spawned := _SPAWNED.fullmatch(line):
        return Heading((int(spawned[1]),), local=True)
    if named := list(_WHO.finditer(line)):
        return _of_ranks(line, named)
    if host := _HOST.fullmatch(line):
        return Heading(host=host[1])
    if count := _COUNT.fullmatch(line):
        return Heading(processes=int(count[1]))
    # A plural stands for two at least, which is what decides who is in the minority.
    return Heading(processes=2) if _OTHERS.fullmatch(line) else None


def _of_ranks(line: str, named: list[re.Match[str]]) -> Heading | None:
    who = next((found for found in named if not found["local"]), named[0])
    before, after = line[: who.start()], line[who.end() :]
    host = _HOST_IN_PATH.search(re.sub(r"(?i)(node|host) (?=\d)", r"\1", line).replace(" ", "/"))
    if host:
        before = before.replace(host[1], "")
    bare = _BEFORE.fullmatch(before) and _AFTER.fullmatch(after)
    announces = line.rstrip("*_` ").endswith(":") or line.startswith(("==>", "#"))
    if not bare and not (announces and sum(not found["local"] for found in named) <= 1):
        return None
    return Heading(numbers_in(who["numbers"]), bool(who["local"]), host and host[1].strip(",:)"))


def numbers_in(text: str) -> tuple[int, ...]:
    """Those of a list such as `0, 2-4 and 7`."""
    numbers: list[int] = []
    for span in re.findall(_SPAN, text):
        ends = [int(end) for end in re.findall(r"\d+", span)]
        numbers += range(ends[0], ends[-1] + 1)[: max(0, MOST_LISTED - len(numbers))]
    return tuple(dict.fromkeys(numbers))


def rank_in(name: str) -> int | None:
    """The rank that a file's name or folder tells, as in `dumps/rank3.txt`."""
    found = _RANK_IN_NAME.findall(name)
    return int(found[-1]) if found else None


def host_in(name: str) -> str | None:
    """The node that a file's name or folder tells, as in `node3/dump.txt`."""
    found = _HOST_IN_PATH.search("/".join(PurePosixPath(name).parts[-2:]))
    return found[1] if found else None
