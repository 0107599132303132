"""What NCCL's RAS report shows of a job that is known to be stalled."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from stagewatch.report.wording import counted

from ..evidence import Process, RankEvidence, RasCommunicator, RasGroup, RasProcess, RasReport
from ..findings import Finding
from ..job import Rank
from ..phrases import listing, party, sentence, who
from .advice import ADVICE, UNDER_WATCH

_TWICE = "Ask `ncclras` twice: in a healthy job too some ranks are behind, but the counts rise."
_LOOK = f"Take `py-spy dump` of a rank on each side, to see where they part. {_TWICE}"
_LOST = ("DEAD", "UNRESPONSIVE")


def explain(report: RasReport) -> list[Finding]:
    """Empty if all ranks answer and agree."""
    ranks = _Ranks(report)
    if lost := _of_lost(report, ranks):
        return [lost]
    # A rank that is ahead in one communicator waits there, which is why it is behind in others.
    waiting = {
        rank
        for communicator in report.communicators
        for _, ahead in _gaps(communicator)
        for rank in ranks.of(communicator, ahead.named)
    }
    found = (_of_communicator(each, ranks, waiting) for each in report.communicators)
    return [finding for finding in found if finding]


def of_agreement(report: RasReport) -> Finding:
    summary = "NCCL's report shows no rank that is behind or out of reach."
    advice = (
        "It counts no sends or receives, and compares no sizes. Ask `ncclras` again: if the job "
        f"still stands, add the ranks' stacks or Flight Recorder's dumps. {UNDER_WATCH}"
    )
    return Finding("undetermined", summary, advice, confidence="unsure", holds_up=False)


class _Ranks:
    """NCCL numbers ranks within a communicator. Only one of the whole job gives global ranks."""

    def __init__(self, report: RasReport) -> None:
        self._world_size = report.world_size
        self._known: dict[object, Rank] = {}
        for communicator in filter(self._is_whole, report.communicators):
            self.of(communicator, [p for group in communicator.groups for p in group.named])

    def _is_whole(self, communicator: RasCommunicator | None) -> bool:
        return communicator is not None and self._world_size in (None, communicator.size)

    def of(self, communicator: RasCommunicator | None, named: Iterable[RasProcess]) -> list[Rank]:
        found = []
        for process in named:
            number = process.rank if self._is_whole(communicator) else None
            if process.pid is not None or number is not None:
                evidence = RankEvidence(rank=number, process=Process(pid=process.pid))
                key = (process.host, process.pid) if process.pid else number
                found.append(self._known.setdefault(key, Rank(evidence, process.host, "live")))
        return found


def _of_lost(report: RasReport, ranks: _Ranks) -> Finding | None:
    within = [(each, g) for each in report.communicators for g in each.groups if g.status in _LOST]
    groups = report.unreachable or [group for _, group in within]
    if not groups:
        return None
    numbered = list(dict.fromkeys(r for each, g in within for r in ranks.of(each, g.named)))
    lost = ranks.of(None, [p for group in report.unreachable for p in group.named]) or numbered
    if len(lost) == len(numbered) == 1 and lost[0].number < 0:
        # Before NCCL 2.26 the process and its rank stand in different paragraphs.
        lost[0].evidence.rank, lost[0].number = numbered[0].evidence.rank, numbered[0].number
    dead = any(group.status == "DEAD" for group in groups)
    state = "considered dead" if dead else "not answering"
    names = _named(lost) if lost else counted(groups[0].count, "process")
    return Finding(
        "rank_exited" if dead else "rank_frozen",
        f"NCCL reports {names} as {state}.",
        "See whether that process is stopped or gone, and whether its node can be reached. "
        + ADVICE["rank_exited"],
        {rank: party(rank, state, None) for rank in lost},
    )


def _gaps(communicator: RasCommunicator) -> Iterator[tuple[RasGroup, RasGroup]]:
    """For each operation whose counts differ, the ranks furthest behind and furthest ahead."""
    by_op: dict[str, list[RasGroup]] = defaultdict(list)
    for group in communicator.groups:
        if group.op:
            by_op[group.op].append(group)
    for groups in by_op.values():
        ordered = sorted(groups, key=lambda group: group.launched or 0)
        if len(ordered) > 1:
            yield ordered[0], ordered[-1]


def _of_communicator(each: RasCommunicator, ranks: _Ranks, waiting: set[Rank]) -> Finding | None:
    gaps = list(_gaps(each))
    if not gaps:
        return _of_status(each, ranks)
    behind, ahead = min(gaps, key=lambda gap: gap[0].count)
    late = ranks.of(each, behind.named)
    instead = next((a.op for _, a in gaps if late and ranks.of(each, a.named) == late), None)
    free = late if instead else [rank for rank in late if rank not in waiting]
    blamed = free or late
    # Where most are behind, they may be late, or a lone rank may have made a call of its own.
    if behind.count > ahead.count and free == late:
        blamed = ranks.of(each, ahead.named) if ahead.count == 1 else []
        free = []
    sides = [
        f"{_side(ranks.of(each, g.named), g)} launched {counted(g.launched or 0, 'call')}"
        for g in (behind, ahead)
    ]
    other = f", and more of {instead}" if instead else ""
    summary = sentence(f"{sides[0]} of {behind.op}{other}, while {sides[1]}")
    doing = "ahead of the others" if blamed and blamed[0] not in late else "behind the others"
    advice = ADVICE["collective_mismatch"] if instead else _LOOK
    culprits = {rank: party(rank, f"{doing} in {behind.op}", None) for rank in blamed}
    return Finding("collective_mismatch", summary, advice, culprits, "likely" if free else "unsure")


def _of_status(each: RasCommunicator, ranks: _Ranks) -> Finding | None:
    groups = sorted((g for g in each.groups if g.status != "RUNNING"), key=lambda g: g.count)
    if not groups:
        return None
    odd = min(each.groups, key=lambda group: group.count)
    sides = [f"{_side(ranks.of(each, g.named), g)} the status {g.status}" for g in each.groups]
    statuses = {group.status for group in groups}
    blamed = ranks.of(each, odd.named) if len(each.groups) > 1 or "ERROR" in statuses else []
    return Finding(
        "transport_stall"
        if "ERROR" in statuses
        else "rendezvous"
        if "INIT" in statuses
        else "collective_mismatch",
        sentence(f"in one of NCCL's communicators, {listing(sides)}"),
        "A communicator is built and ended by all of its ranks together. Read the odd ranks' logs "
        f"with `NCCL_DEBUG=WARN`, and take `py-spy dump` of them. {_TWICE}",
        {rank: party(rank, f"has the status {odd.status}", None) for rank in blamed},
        "unsure",
    )


def _side(ranks: list[Rank], group: RasGroup) -> str:
    names = _named(ranks) if 0 < len(ranks) == group.count else counted(group.count, "rank")
    return f"{names} {'has' if group.count == 1 else 'have'}"


def _named(ranks: list[Rank]) -> str:
    first = ranks[0]
    if len(ranks) > 1 or not first.host:
        return who(ranks)
    place = f"process {first.evidence.process.pid} on {first.host}"
    return f"{who(ranks)} ({place})" if first.number >= 0 else place
