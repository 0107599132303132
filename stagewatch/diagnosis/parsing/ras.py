"""The status report of NCCL's RAS service (2.24 and later), as text or JSON (2.28.7 and later)."""

import re
from collections import defaultdict
from collections.abc import Iterable

from pydantic import BaseModel, Field
from pydantic_core import from_json

from ..evidence import UNNAMED_OP, RasCommunicator, RasGroup, RasProcess, RasReport
from .operations import op_name

_MARK = re.compile(
    r"Communicators\.\.\. \(|Communicator ranks have different|Missing communicator data from"
    r"|unreachable via the RAS network|per comm +per node +per comm|\"collective_counts\""
)
_JSON_START = re.compile(r'\{\s{0,80}"(?:nccl_version|communicators)')
# NCCL 2.28.9 leaves out a comma in each missing rank.
_MISSING_COMMA = re.compile(r'(?<=[\d"])(?=\s{1,40}"\w{1,40}":)')
_TOTALS = re.compile(r"\d{1,6}(?: +[\d-]{1,13}){2} +\d{1,6} +(\d{1,6})")
_ROW = re.compile(r"(\d{1,6}) +\d{1,6}(?: +[\d-]{1,13}){2} +(\d{1,6}) +\d{1,9} +[A-Z][A-Z, ]{1,80}")
_COMMUNICATOR = re.compile(r"#(\d{1,6})-\d{1,6} \((\w{1,16})\) [A-Z]{1,20}")
_COUNTS_OF = re.compile(r"Communicator ranks have different (\w{1,40}) operation counts")
_ALIKE = re.compile(
    r"(?:(?P<count>\d{1,6}) ranks have|Rank \d{1,6} has) (?:status (?P<status>\w{1,20})"
    r"|launched up to operation (?P<launched>\d{1,18})|not launched any operations)"
)
_TROUBLES = (
    (re.compile(r"Missing communicator data from (\d{1,6}) "), "UNRESPONSIVE"),
    (re.compile(r"(\d{1,6}) job process(?:es are| is) considered dead"), "DEAD"),
    (re.compile(r"(?:Initialization|Asynchronous) errors? on (\d{1,6}) rank"), "ERROR"),
)
_RANK = re.compile(r"Rank (\d{1,6}) .{0,80}?-- (?:.{0,60}?ss ?(\d{1,9}) ?on ?node ?(\S{1,80}))?")
_MISSING = re.compile(r"The missing ranks?: ([\d, ]{1,10000})")
_PROCESS = re.compile(r"Process (\d{1,9}) on node (\S{1,80}) managing")
_IN_PROGRESS = 7


def read_ras(text: str) -> RasReport | None:
    """The last report in a text, which may hold other things too. None if there is none."""
    if not _MARK.search(text):
        return None
    if starts := list(_JSON_START.finditer(text)):
        return _of_json(text[starts[-1].start() :])
    last = text[max(0, text.rfind("Job summary")) :]
    return _of_text(line.strip() for line in last.splitlines())


def _of_text(lines: Iterable[str]) -> RasReport:
    report, sizes, op = RasReport(), {}, UNNAMED_OP
    communicators: dict[str, RasCommunicator] = {}
    groups = report.unreachable
    for line in lines:
        if totals := _TOTALS.fullmatch(line):
            report.world_size = int(totals[1])
        elif row := _ROW.fullmatch(line):
            sizes[row[1]] = int(row[2])
        elif named := _COMMUNICATOR.fullmatch(line):
            new = RasCommunicator(name=named[2], size=sizes.get(named[1]))
            groups = communicators.setdefault(named[2], new).groups
        elif counts := _COUNTS_OF.match(line):
            op = op_name(counts[1])
        elif group := _group(line, op):
            if group.launched is not None and groups is report.unreachable:
                groups = communicators.setdefault("", RasCommunicator(name="")).groups
            groups.append(group)
        if groups:
            groups[-1].named += _processes(line)
    report.communicators = list(communicators.values())
    return report


def _group(line: str, op: str) -> RasGroup | None:
    if alike := _ALIKE.match(line):
        count = int(alike["count"] or 1)
        if alike["status"]:
            return RasGroup(status=alike["status"].replace("UNKNOWN", "NOCOMM"), count=count)
        return RasGroup(op=op, launched=int(alike["launched"] or 0), count=count)
    for pattern, status in _TROUBLES:
        if found := pattern.match(line):
            return RasGroup(status=status, count=int(found[1]))
    return None


def _processes(line: str) -> list[RasProcess]:
    if rank := _RANK.match(line):
        return [RasProcess(rank=int(rank[1]), host=rank[3], pid=int(rank[2]) if rank[2] else None)]
    if process := _PROCESS.match(line):
        return [RasProcess(host=process[2], pid=int(process[1]))]
    missing = _MISSING.match(line)
    return [RasProcess(rank=int(n)) for n in re.findall(r"\d{1,6}", missing[1] if missing else "")]


class _Status(BaseModel):
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    unresponsive: bool | None = None
    considered_dead: bool = False

    @property
    def word(self) -> str:
        words = {
            "DEAD": self.considered_dead,
            "UNRESPONSIVE": self.unresponsive,
            "NOCOMM": self.unresponsive is False,
            "ERROR": {self.init_state, self.async_error} - {0, _IN_PROGRESS},
            "ABORT": self.abort_flag,
            "FINALIZE": self.finalize_called or self.destroy_flag,
            "INIT": self.init_state,
        }
        return next((word for word, holds in words.items() if holds), "RUNNING")


class _Rank(RasProcess):
    status: _Status = _Status()
    collective_counts: dict[str, int] = Field(default_factory=dict)


class _Communicator(BaseModel):
    hash: str = ""
    size: int | None = None
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(BaseModel):
    communicators: list[_Communicator]


def _of_json(text: str) -> RasReport | None:
    try:
        data = from_json(_MISSING_COMMA.sub(",", text), allow_partial=True)
        listed = _Report.model_validate(data).communicators
    except ValueError:
        return None
    everyone = [rank for each in listed for rank in (*each.ranks, *each.missing_ranks)]
    processes = {(rank.host, rank.pid): rank for rank in everyone}
    size = max([len(processes), *(each.size or 0 for each in listed)])
    report = RasReport(world_size=size, communicators=list(map(_communicator, listed)))
    for status in ("UNRESPONSIVE", "DEAD"):
        lost = [
            RasProcess(host=r.host, pid=r.pid)
            for r in processes.values()
            if r.status.word == status
        ]
        if lost:
            report.unreachable.append(RasGroup(status=status, count=len(lost), named=lost))
    return report


def _communicator(listed: _Communicator) -> RasCommunicator:
    """Groups its ranks as the text report does."""
    alike: dict[str | None, dict[str | int, list[RasProcess]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank in (*listed.ranks, *listed.missing_ranks):
        process = RasProcess(rank=rank.rank, host=rank.host, pid=rank.pid)
        alike[None][rank.status.word].append(process)
        for op, launched in rank.collective_counts.items():
            alike[op_name(op)][launched].append(process)
    groups = [
        RasGroup(op=op, launched=value, count=len(named), named=named)
        if isinstance(value, int)
        else RasGroup(status=value, count=len(named), named=named)
        for op, sides in alike.items()
        if len(sides) > 1 or (op is None and "RUNNING" not in sides)
        for value, named in sides.items()
    ]
    return RasCommunicator(name=listed.hash.removeprefix("0x"), size=listed.size, groups=groups)
