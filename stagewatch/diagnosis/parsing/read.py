"""Finds the evidence in any files and texts."""

import re
from collections import defaultdict
from collections.abc import Iterable

from stagewatch.errors import StagewatchError
from stagewatch.redaction import Redactor
from stagewatch.report.wording import counted

from .. import frames as stack
from ..collector import collector_paused
from ..evidence import (
    Bundle,
    Capture,
    LoggedFault,
    LoggedRank,
    NodeEvidence,
    RankEvidence,
    RasReport,
)
from . import (
    bundles,
    faulthandler,
    flight_recorder,
    pickles,
    pyspy_json,
    pyspy_text,
    tracebacks,
)
from .assembly import NOT_A_RANK, assemble, doubts
from .dumps import Dump
from .headings import host_in
from .lines import Label, Line, is_folded, labelled_lines
from .logs import LogReader
from .ras import read_ras
from .sources import Source, unpacked

MOST_UNPACKED = 1 << 30
MOST_QUOTED = 3
_PY_SPY = re.compile(r"(?::\d{1,9}|\.py)\)$|Failed to (?:suspend|get stack)", re.MULTILINE)
_FAULTHANDLER = re.compile(r'", line (?:\d{1,9}|\?{3}) in ')
_FENCE = re.compile(r"\s*```(?:json)?")
_EXPECTED = (
    "Give the output of `py-spy dump` (text or JSON) or of faulthandler, Flight Recorder's dumps, "
    "a log with the errors of torch.distributed or NCCL, a report of `ncclras`, or an evidence "
    "bundle"
)
# Texts that people take for evidence, by a mark of each.
_NEAR_MISSES = {
    "\0": "it is binary or UTF-16; unpack it, or save it as UTF-8",
    '"culprits"': "it is a finished report, and the evidence is the bundle saved with it",
    "Permission Denied": "py-spy was denied access; run it with sudo",
    "Failed to suspend": "py-spy could not suspend the process; try it with --nonblocking",
    **dict.fromkeys(
        ("_invoke_run", "launcher/runner.py", "in start_processes", "start_processes ("),
        "it shows the launcher, which only waits for the ranks. Read the ranks' own errors above "
        "it, or take their stacks with `py-spy dump --subprocesses --pid LAUNCHER`",
    ),
    "Traceback (most recent call last)": "it shows a crash and no hang; read its first traceback",
    "NCCL INFO": "NCCL logs its calls only with NCCL_DEBUG_SUBSYS=INIT,COLL",
}
_FOLDED = (
    "Ray has folded the like lines of several ranks into one, so a rank that is not shown may not "
    "have been silent. Take the log again with `RAY_DEDUP_LOGS=0`."
)
_ELIDED = "Lines have been cut out of the log, and a rank's may be among them. Give the whole log."
_SCRAPS = (
    "Some lines on calls could not be read, and may be any rank's. Give the log as it was saved."
)


@collector_paused()
def read_evidence(sources: Iterable[Source], most_unpacked: int = MOST_UNPACKED) -> Bundle:
    """Takes each source's name and content. A saved bundle holds more than any dump, and wins."""
    reader = _Reader()
    for name, content in unpacked(sources, most_unpacked):
        reader.take(name, content)
    return bundles.combine(reader.saved) if reader.saved else reader.bundle()


class _Reader:
    def __init__(self) -> None:
        self.saved: list[tuple[str, Bundle]] = []
        self._names: list[str] = []
        self._without_evidence: list[str] = []
        self._dumps: list[tuple[str, Dump]] = []
        self._failed_calls: list[tuple[str, Dump]] = []
        self._log = LogReader()
        self._recordings = flight_recorder.Recordings()
        self._ras: RasReport | None = None
        self._refusals: list[str] = []
        self._folded = False
        self._hint: str | None = None

    def take(self, name: str, content: str | bytes) -> None:
        self._names.append(name)
        if isinstance(content, bytes) and pickles.is_pickle(content):
            self._take_recording(name, content)
            return
        text = content if isinstance(content, str) else content.decode(errors="replace")
        text = unfenced = text.removeprefix("\ufeff")
        if fence := _FENCE.match(text):
            unfenced = text[fence.end() :].rstrip().removesuffix("```")
        if bundles.is_bundle(unfenced):
            self.saved.append((name, bundles.read_bundle(name, unfenced)))
        elif flight_recorder.has_dumps(text):
            self._take_recording(name, text)
            if text.lstrip()[:1] + text.rstrip()[-1:] != "{}":  # A log may stand beside them.
                self._take_lines(name, list(labelled_lines(text)))
        elif not self._take_lines(name, list(labelled_lines(text))):
            self._without_evidence.append(name)
        self._folded |= is_folded(text)
        self._hint = self._hint or _near_miss(text)

    def _take_recording(self, name: str, content: str | bytes) -> None:
        try:
            if isinstance(content, str):
                self._recordings.add_text(name, content)
            elif flight_recorder.is_dump(data := pickles.plain_data(content)):
                self._recordings.add(name, data)
            else:
                self._without_evidence.append(name)
        except ValueError as error:
            self._refusals.append(f"{name} is a pickle that was not read ({error})")
        except StagewatchError as error:
            self._refusals.append(str(error))

    def _take_lines(self, name: str, lines: list[Line]) -> bool:
        """Whether they held anything. Ranks' lines may be interleaved, so each is read alone."""
        streams: dict[Label, list[str]] = defaultdict(list)
        for label, line in lines:
            streams[label].append(line)
        dumps: list[Dump] = []
        raised: list[tracebacks.Traceback] = []
        for label, stream in streams.items():
            text = "\n".join(stream)
            if _PY_SPY.search(text):
                dumps += pyspy_text.read(label, stream)
            if '"thread_id"' in text:
                dumps += pyspy_json.read(label, text)
            if _FAULTHANDLER.search(text):
                dumps += faulthandler.read(label, stream)
            if ", in " in text:
                raised += tracebacks.read(label, stream)
            self._ras = (ras := read_ras(text)) or self._ras
            dumps += [Dump(label)] if ras else []
        told = self._log.read(lines, name)
        for traceback in raised:
            self._take_traceback(name, traceback)
        self._dumps += ((name, dump) for dump in dumps)
        return bool(dumps or raised or told)

    def _take_traceback(self, name: str, traceback: tracebacks.Traceback) -> None:
        """An interrupt shows where a rank was. An error in communication shows that it waited."""
        if stack.shows(NOT_A_RANK, stack.called_by_user(traceback.frames)):
            return
        if traceback.interrupted or not traceback.exception:
            self._dumps.append((name, traceback.dump))
            return
        self._log.add_traceback(traceback, name)
        if stack.communication(traceback.frames):
            self._failed_calls.append((name, traceback.dump))

    def bundle(self) -> Bundle:
        several = len(self._names) > 1
        nodes = assemble(self._dumps, several)
        if nodes and self._failed_calls:
            seen = {rank.rank for node in nodes for rank in node.ranks} - {None}
            failed = [each for each in self._failed_calls if each[1].label.rank not in seen]
            nodes = assemble(self._dumps + failed, several)
        logged, faults = self._log.logged(), self._log.faults()
        if not faults and not any(entry.call for entry in logged):
            logged = [entry for entry in logged if entry.exception and nodes]
        told: list[LoggedRank | LoggedFault] = [*logged, *faults]
        for each in () if several else told:
            each.file = None
        sizes = self._recordings.world_size, self._log.world_size if logged or faults else 0
        world_size = max(size or 0 for size in sizes)
        _add_histories(nodes, self._recordings.ranks(world_size))
        bundle = Bundle(pasted=True, logged=logged, faults=faults, ras=self._ras)
        bundle.world_size, bundle.captures = world_size or None, [Capture(nodes=nodes)]
        if bundles.is_empty(bundle):
            raise self._nothing_found()
        bundle.gaps, bundle.notes = self._gaps(), [*self._notes(), *doubts(nodes)]
        return bundle

    def _gaps(self) -> list[str]:
        log = self._log
        gaps = {_FOLDED: self._folded, _ELIDED: log.elided, _SCRAPS: log.may_lack_calls}
        refusals = [f"{refusal}." for refusal in self._refusals[:MOST_QUOTED]]
        return [gap for gap, holds in gaps.items() if holds] + refusals

    def _notes(self) -> list[str]:
        notes = self._recordings.notes[-MOST_QUOTED:]
        if unread := self._log.unread:
            shown = "; ".join(map(_quoted, unread[:MOST_QUOTED]))
            notes.append(f"Not understood, and left out ({counted(len(unread), 'line')}): {shown}")
        if (names := self._without_evidence) and len(names) < len(self._names):
            shown = ", ".join(names[:MOST_QUOTED]) + (", ..." if len(names) > MOST_QUOTED else "")
            notes.append(f"Nothing on a hang was found in {counted(len(names), 'file')}: {shown}")
        return notes

    def _nothing_found(self) -> StagewatchError:
        if self._refusals:
            return StagewatchError(self._refusals[0])
        names, hint = self._names, self._hint
        where = names[0] if len(names) == 1 else counted(len(names), "file")
        if self._log.unread:
            hint = f"this line was not understood: {_quoted(self._log.unread[0])}"
        return StagewatchError(
            f"no evidence of a hang in {where}{f': {hint}' if hint else ''}. {_EXPECTED}"
        )


def _add_histories(nodes: list[NodeEvidence], recorded: list[RankEvidence]) -> None:
    """Puts each rank's calls with its stacks, where both are there."""
    dumped = {rank.rank: rank for node in nodes for rank in node.ranks}
    alone: dict[str | None, list[RankEvidence]] = defaultdict(list)
    for history in recorded:
        if rank := dumped.get(history.rank):
            rank.joined, rank.groups = history.joined, history.groups
            rank.calls, rank.sites = history.calls, history.sites
        else:
            alone[host_in(history.file or "")].append(history)
    nodes += (NodeEvidence(host=host, ranks=ranks) for host, ranks in alone.items())


def _quoted(line: str) -> str:
    return "`" + Redactor().text(line[:2000])[:200].replace("`", "'").strip() + "`"


def _near_miss(text: str) -> str | None:
    if not text.strip():
        return "it is empty"
    return next((hint for mark, hint in _NEAR_MISSES.items() if mark in text), None)
