"""Finds the evidence in any texts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from stagewatch.errors import StagewatchError
from stagewatch.report.wording import counted

from ..collector import collector_paused
from ..evidence import Bundle, Capture
from . import bundles, faulthandler, pyspy_json, pyspy_text
from .assembly import assemble
from .dumps import Dump
from .lines import Label, labelled_lines
from .nccl import LogReader

_PY_SPY_FRAME = re.compile(r"(?::\d{1,9}|\.py)\)$", re.MULTILINE)
_FENCE = re.compile(r"\s*```(?:json)?")
_EXPECTED = (
    "Give the output of `py-spy dump` (text or JSON) or of faulthandler, a log with NCCL's "
    "`Watchdog caught collective operation timeout` lines, or an evidence bundle"
)
# Texts that people take for evidence, by a mark of each.
_NEAR_MISSES = {
    "\0": "it is binary or UTF-16; unpack it, or save it as UTF-8",
    '"culprits"': "it is a finished report, and the evidence is the bundle saved with it",
    "Permission Denied": "py-spy was denied access; run it with sudo",
    "Traceback (most recent call last)": "it shows a crash and no hang; read its first traceback",
}


@collector_paused()
def read_evidence(sources: Iterable[tuple[str, str]]) -> Bundle:
    """Takes the name and text of each source. A saved bundle holds more than any dump, and wins."""
    saved: list[tuple[str, Bundle]] = []
    dumps: list[tuple[str, Dump]] = []
    log = LogReader()
    names, hint = [], None
    for name, text in sources:
        names.append(name)
        text = text.removeprefix("\ufeff")
        if fence := _FENCE.match(text):
            text = text[fence.end() :].rstrip().removesuffix("```")
        if bundles.is_bundle(text):
            saved.append((name, bundles.read_bundle(name, text)))
            continue
        lines = list(labelled_lines(text))
        log.read(lines)
        dumps += ((name, dump) for dump in _dumps(lines))
        hint = hint or _near_miss(text)
    if saved:
        return bundles.combine(saved)
    nodes, logged = assemble(dumps), log.logged()
    if not nodes and not logged:
        where = names[0] if len(names) == 1 else counted(len(names), "file")
        raise StagewatchError(
            f"no evidence of a hang in {where}{f': {hint}' if hint else ''}. {_EXPECTED}"
        )
    world_size = log.world_size if logged else None
    return Bundle(
        pasted=True, world_size=world_size, logged=logged, captures=[Capture(nodes=nodes)]
    )


def _dumps(lines: list[tuple[Label, str]]) -> Iterator[Dump]:
    """The lines of different ranks may be interleaved, so each label is read by itself."""
    streams: dict[Label, list[str]] = defaultdict(list)
    for label, line in lines:
        streams[label].append(line)
    for label, stream in streams.items():
        text = "\n".join(stream)
        if _PY_SPY_FRAME.search(text):
            yield from pyspy_text.read(label, stream)
        if '"thread_id"' in text:
            yield from pyspy_json.read(label, text)
        if "most recent call first" in text:
            yield from faulthandler.read(label, stream)


def _near_miss(text: str) -> str | None:
    if not text.strip():
        return "it is empty"
    return next((hint for mark, hint in _NEAR_MISSES.items() if mark in text), None)
