"""The sinks of the wait-for graph: running ranks that others wait for, and that wait for none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from stagewatch.report.model import ComparedCall

from .. import frames as stack
from ..activity import Activity, activity_of, is_exiting
from ..findings import Finding
from ..graph import Block, WaitGraph
from ..job import Rank, is_p2p
from ..phrases import (
    at,
    at_line,
    call_name,
    compared,
    line_of,
    location,
    party,
    sentence,
    subject,
    who,
)
from . import activity_fixes, exceptions, mismatch_fixes, mismatches, nccl_deadlocks
from .advice import ADVICE, RECURS, STORE_KEY

GONE_EARLY = (
    "Give every rank the same number of batches (`drop_last`, or DDP's `join()`), and look for an "
    f"early `break` or `return`. {RECURS}"
)


def explain(graph: WaitGraph, sinks: Mapping[int, tuple[Rank, Block]]) -> Iterator[Finding]:
    unseen, late, outside = [], [], []
    finished: dict[Block, list[Rank]] = defaultdict(list)
    for _, (rank, block) in sorted(sinks.items()):
        if rank.condition == "unseen":
            unseen.append(rank)
        elif rank.condition != "live":
            continue
        elif block.kind == "joining" or rank.evidence.joined == "no":
            late.append(rank)
        elif rank.has_finished or is_exiting(rank):
            finished[block].append(rank)
        else:
            outside.append(rank)
    if unseen:
        yield _of_unseen(unseen, sinks[unseen[0].number][1])
    if late:
        yield _of_late(late)
    yield from (_of_finished(graph, ranks, block) for block, ranks in finished.items())
    # A rank that is at work in an `except` block is not blocked there.
    blocked = [r for r in outside if r.evidence.exception and r.stands_still and not r.main.active]
    if hidden := exceptions.explain(graph.job, blocked):
        yield hidden
    yield from by_activity(r for r in outside if not hidden or r not in hidden.culprits)


def by_activity(ranks: Iterable[Rank]) -> Iterator[Finding]:
    """One finding for the ranks that do the same thing on the same line."""
    alike: dict[tuple[str, str | None], dict[Rank, Activity]] = defaultdict(dict)
    for rank in ranks:
        activity = activity_of(rank)
        alike[activity.doing, location(activity.line)][rank] = activity
    for group in alike.values():
        activity = next(iter(group.values()))
        # A debugger stops on the line after `breakpoint()`, whose text would mislead.
        place = at if activity.cause == "waiting_for_input" else at_line
        summary = sentence(f"{subject(group)} {activity.doing}{place(activity.line)}")
        advice = activity.advice or ADVICE[activity.cause]
        if fix := activity_fixes.known_fix(next(iter(group)), activity):
            summary, advice = f"{summary} {fix[0]}", fix[1]
        finding = Finding(
            activity.cause,
            summary,
            advice,
            {rank: party(rank, its.doing, its.line) for rank, its in group.items()},
        )
        if activity.child and len(group) == 1:
            rank = next(iter(group))
            finding.notes.append(
                f"That line is in process {activity.child.pid}; "
                f"{who(group)} itself waits{at(line_of(rank))}."
            )
        yield finding


def _of_unseen(ranks: list[Rank], block: Block) -> Finding:
    if block.kind == "joining":
        summary = sentence(f"{who(ranks)} never joined the job, and no node has such a rank")
        culprits = {rank: party(rank, "not seen on any node", None) for rank in ranks}
        return Finding("rendezvous", summary, ADVICE["rendezvous"], culprits, "unsure")
    return Finding(
        "undetermined",
        sentence(f"ranks wait in {block.name} for {who(ranks)}, of which there is no evidence"),
        "Evidence from the other nodes would decide. Under `stagewatch watch`, run one on each "
        "node, with one shared `--report-dir`.",
        confidence="unsure",
    )


def _of_late(ranks: list[Rank]) -> Finding:
    activities = {rank: activity_of(rank) for rank in ranks}
    first = activities[ranks[0]]
    doing = first.doing if first.known else "still"
    detail = f": {subject(ranks[:1]) if len(ranks) > 1 else 'it is'} {doing}{at_line(first.line)}"
    return Finding(
        "rendezvous",
        sentence(
            f"{subject(ranks, 'has', 'have')} not joined the job{detail if first.line else ''}"
        ),
        f"See what holds that line up. {first.advice or ''}".strip(),
        {rank: party(rank, f"not joined, {a.doing}", a.line) for rank, a in activities.items()},
    )


def _of_finished(graph: WaitGraph, ranks: list[Rank], block: Block) -> Finding:
    """Ranks that are done with the job, while others still need them."""
    waiters = [rank for rank, _ in block.waiters]
    waiter, call = block.waiters[0]
    line = line_of(waiter, call)
    left = ranks[0].has_finished and not ranks[0].evidence.exiting
    did = "left the process group" if left else "reached the end of the script"
    name = call_name(call) if call else block.name
    finding = Finding(
        "p2p_mismatch" if call and is_p2p(call) else "collective_mismatch",
        sentence(f"{who(ranks)} {did}, while {subject(waiters)} still in {name}{at(line)}"),
        GONE_EARLY,
        {rank: party(rank, did, line_of(rank)) for rank in ranks},
        mismatch=[ComparedCall(ranks=[rank.number for rank in ranks])],
    )
    if block.name == stack.STORE_WAIT:
        finding.advice = STORE_KEY
        finding.culprits = {r: party(r, f"in {name}", line_of(r)) for r in waiters}
    if call is None:
        return exceptions.explain(graph.job, ranks) or replace(finding, mismatch=[])
    finding.mismatch.append(compared(waiters, call, line))
    if is_p2p(call):
        finding.culprits[waiter] = party(waiter, f"waiting in {name}", line)
    finding = nccl_deadlocks.explain(graph, [(waiter, block)]) or finding
    if earlier := mismatches.first_in_history(graph.job, [(waiter, call)]):
        finding = mismatches.explain(earlier)
    elif shifted := mismatches.of_divergence(graph.job, waiter, call, ranks[0], finding):
        finding = shifted
    elif not is_p2p(call) and finding.advice == GONE_EARLY:
        finding.advice = mismatch_fixes.of_lone_call(waiter, call) or GONE_EARLY
        if len(waiters) < len(ranks):  # The few have made a call too many.
            finding.culprits = {rank: party(rank, f"waiting in {name}", line) for rank in waiters}
    finding = exceptions.explain(graph.job, ranks) or finding
    if block.kind == "absent" and _left_for_good(ranks[0], call.group in waiter.nccl_groups):
        return replace(finding, proof="involved", involved=[*waiters, ranks[0]])
    return finding


def _left_for_good(rank: Rank, on_nccl: bool) -> bool:
    """NCCL joins lazily, so there the others may be in a new group that this rank will join."""
    leaving = stack.communication(rank.main.frames) == "destroy_process_group"
    return rank.has_finished and (leaving or not on_nccl)
