"""The fallback without histories: what can be told from stacks alone.

The odd stack out is often a victim's, so a rank is blamed for what it is doing, and for being in
the minority only where nothing else speaks.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stagewatch.report.model import Confidence
from stagewatch.report.wording import counted

from .. import frames as stack
from ..activity import activity_of
from ..findings import Finding
from ..job import Job, Rank
from ..phrases import at, at_line, line_of, listing, party, sentence, subject, who
from .advice import ADVICE, UNDER_WATCH
from .awaited_ranks import GONE_EARLY, by_activity

_PIPELINE = re.compile(r"pipe|p2p|schedule", re.IGNORECASE)
_P2P = re.compile(r"send|recv")
_NOT_COLLECTIVE = re.compile(r"send|recv|wait|^communication$")
# What a pipeline's schedule has queued on the device when it starts each pass.
_QUEUED_BEFORE = {
    "_exec_backward_pass": "the receive of gradients from the next pipeline stage",
    "_exec_forward_pass": "the receive of activations from the previous pipeline stage",
}
_ALL_STACKS = (
    "Take `py-spy dump --native --pid PID` of every rank, twice, and diagnose them together."
)
_IN_FINALLY = (
    "If `destroy_process_group` stands in a `finally` or `except` block, it may hide an exception, "
    "since it waits for ranks that are still training: call it only after success."
)
_AT_WORK = ("slow_code", "busy_loop")
MOST_PLACES = 3


def waiting_in(rank: Rank) -> str | None:
    """The communication that a rank's stack shows it to wait for."""
    frames = rank.main.frames
    if call := stack.communication(frames):
        return call
    if rank.may_have_device and stack.waits_for_device(frames):
        return "a read from the GPU"
    if stack.joins_thread(frames):
        return next(filter(None, (stack.communication(t.frames) for t in rank.threads)), None)
    return None


def explain(job: Job) -> list[Finding]:
    ranks = [rank for rank in job.ranks if rank.condition == "live" and rank.main.frames]
    recorded = [r for r in job.ranks if r.evidence.calls and not r.evidence.process.pid]
    if not ranks and recorded and len(recorded) == len(job.ranks):
        return [_of_finished_calls(job)]
    if not ranks:
        advice = "The ranks' stacks would decide; the notes say why they are missing."
        return [_undetermined("The job makes no progress, and there are no stacks.", advice)]
    if len(job.ranks) == 1:
        return [_of_one(ranks[0])]
    strangers = _strangers(ranks)
    findings = _of_several(job, [rank for rank in ranks if rank not in strangers])
    if strangers:
        note = f"{subject(strangers)} in another program than the waiting ones, and not judged"
        findings[0].notes.append(sentence(note))
    return findings


def _strangers(ranks: list[Rank]) -> set[Rank]:
    """Who dumps every Python process of a node gets TensorBoard and the like too."""

    def files(rank: Rank) -> set[str]:
        return {frame.file for frame in rank.main.frames if not stack.is_plumbing(frame)}

    waiting = [rank for rank in ranks if waiting_in(rank)]
    known = {file for rank in waiting for file in files(rank)}
    commands = {None, *(rank.evidence.process.command for rank in waiting)}
    return {
        rank
        for rank in ranks
        if known and rank.number < 0 and rank.evidence.process.command not in commands
        if any(map(stack.is_top_level, rank.main.frames)) and known.isdisjoint(files(rank))
    }


def _of_several(job: Job, ranks: list[Rank]) -> list[Finding]:
    # On NCCL, ranks that are done wait in destroy_process_group for one that is still saving.
    waiting = [r for r in ranks if waiting_in(r) and not r.has_finished]
    outside = [rank for rank in ranks if not waiting_in(rank)]
    if not outside:
        unread = [r for r in job.ranks if r.evidence.process.stack_error and not r.main.frames]
        finding = _of_unread(unread, ranks) if unread else _of_all_waiting(ranks)
        finding.holds_up = all(map(_waits_for_peers, ranks))
        return [finding]
    if not waiting:
        return [_of_none_waiting(outside)]
    findings = _of_some_waiting(waiting, outside)
    holds_up = any(map(_waits_for_peers, waiting))
    return [replace(finding, holds_up=holds_up) for finding in findings]


def _waits_for_peers(waiting: Rank) -> bool:
    """A read from the GPU does after a CUDA graph with calls in it, which no timeout watches."""
    replays = any(waiting.evidence.groups[name].miscounted for name in waiting.nccl_groups)
    return bool(stack.communication(waiting.main.frames)) or (replays and waiting.stands_still)


def _undetermined(summary: str, advice: str) -> Finding:
    return Finding("undetermined", summary, advice, confidence="unsure", holds_up=False)


def _of_finished_calls(job: Job) -> Finding:
    """Of Flight Recorder's dumps in which no call is open."""
    summary = "The dumps agree, and every call in them is over."
    if missing := [job[number] for number in range(job.world_size) if number not in job.by_number]:
        summary += f" There is none of {who(missing)}."
    advice = "On gloo a call that failed is over too, and sends and receives are not recorded."
    on_gloo = not any(rank.nccl_groups for rank in job.ranks)
    return _undetermined(summary, f"{advice} {_ALL_STACKS}" if on_gloo else _ALL_STACKS)


def _of_one(rank: Rank) -> Finding:
    frames, call, activity = rank.main.frames, waiting_in(rank), activity_of(rank)
    if rank.evidence.joined is not None:
        return _of_none_waiting([rank])
    if not call and activity.known and activity.cause not in _AT_WORK:
        (finding,) = by_activity([rank])
        finding.summary += (
            " That is no wait for another rank, but one stack may show it in passing."
        )
        return replace(finding, confidence="unsure", holds_up=False)
    advice = f"{_ALL_STACKS} {UNDER_WATCH}"
    if any(_PIPELINE.search(frame.file) for frame in frames):
        advice = f"Its neighbours in the pipeline and its tensor group matter most. {advice}"
    if call == "destroy_process_group":
        advice = f"{_IN_FINALLY} {advice}"
    if call and not stack.waits_for_device(frames):
        state = f"is waiting in {call}{at(line_of(rank))}"
    elif call:
        queued = (_QUEUED_BEFORE.get(stack.bare_name(frame)) for frame in frames)
        state = (
            f"only waits for the device{at_line(stack.innermost(frames))}; what is pending was "
            f"queued earlier, probably {next(filter(None, queued), 'a collective or a receive')}"
        )
    else:
        state = f"is{f' {activity.doing}' if activity.known else ''}{at_line(activity.line)}"
    summary = f"{sentence(f'{who([rank])} {state}')} One stack cannot name a culprit."
    return _undetermined(summary, advice)


def _of_some_waiting(waiting: list[Rank], outside: list[Rank]) -> list[Finding]:
    if all(waiting_in(rank) == "init_process_group" for rank in waiting):
        line = line_of(outside[0])
        summary = sentence(f"{subject(outside)} still{at_line(line)}, and not yet in the job")
        culprits = {rank: party(rank, "not joined", line_of(rank)) for rank in outside}
        return [Finding("rendezvous", summary, ADVICE["rendezvous"], culprits)]
    activities = {rank: activity_of(rank) for rank in outside}
    # Many ranks that compute are a job at work, whereas many in one kind of wait are a fault.
    if known := [
        rank
        for rank, its in activities.items()
        if its.known and (its.cause not in _AT_WORK or len(outside) <= len(waiting))
    ]:
        return list(by_activity(known))
    # An unknown line may be a wait for the device, or for a call that was started earlier.
    if len(outside) >= len(waiting) or any(stack.in_backward(rank.main.frames) for rank in outside):
        return [_of_places(waiting + outside)]
    is_idle = all(rank.main.active is False for rank in outside)
    confidence: Confidence = "likely" if is_idle else "unsure"
    return [replace(finding, confidence=confidence) for finding in by_activity(outside)]


def _of_unread(unread: list[Rank], waiting: list[Rank]) -> Finding:
    pids = [str(pid) for rank in unread[:MOST_PLACES] if (pid := rank.evidence.process.pid)]
    known = f" (pid {listing(pids)})" if pids and unread[0].number >= 0 else ""
    return _undetermined(
        f"{sentence(_overview(waiting))} There is no stack of {who(unread)}{known}, so they may "
        "be waiting for that.",
        "See in `/proc/PID/status` whether a debugger holds it (`TracerPid`), or it is stopped or "
        "in disk sleep (`State`). `py-spy dump --nonblocking` reads it without suspending it.",
    )


def _of_teardown(leaving: list[Rank], staying: list[Rank]) -> Finding:
    """A rank that tears down makes no more calls. If most do, the rest made one too many."""
    blamed = leaving if len(leaving) <= len(staying) else staying
    in_p2p = all(_P2P.search(waiting_in(rank) or "") for rank in staying)
    return Finding(
        "p2p_mismatch" if in_p2p else "collective_mismatch",
        sentence(f"{_overview(leaving)}, while {_overview(staying)}"),
        f"{GONE_EARLY} {_IN_FINALLY}" if blamed is leaving else GONE_EARLY,
        {rank: party(rank, f"waiting in {waiting_in(rank)}", line_of(rank)) for rank in blamed},
        "unsure",
    )


def _of_all_waiting(ranks: list[Rank]) -> Finding:
    places = _places(ranks)
    calls = [waiting_in(place[0]) or "" for place in places]
    if calls == ["init_process_group"]:
        summary = f"All {counted(len(ranks), 'process')} shown are in init_process_group."
        summary += " A rank that is not shown never started, or they cannot reach each other."
        return Finding("rendezvous", summary, ADVICE["rendezvous"], confidence="unsure")
    leaving = [rank for rank in ranks if waiting_in(rank) == "destroy_process_group"]
    if 0 < len(leaving) < len(ranks):
        return _of_teardown(leaving, [rank for rank in ranks if rank not in leaving])
    in_pipeline = any(_PIPELINE.search(f.file) for place in places for f in place[0].main.frames)
    if len(places) != 2 or in_pipeline or any(map(_NOT_COLLECTIVE.search, calls)):
        return _of_places(ranks)
    many, few = places
    if calls[0] == calls[1] or 2 * len(few) > len(many):
        return _of_places(ranks)
    return Finding(
        "collective_mismatch",
        sentence(f"{_place(few)}, while {_place(many)}"),
        f"Stacks do not show process groups, so this assumes one. {ADVICE['collective_mismatch']}",
        {rank: party(rank, f"waiting in {calls[1]}", line_of(rank)) for rank in few},
        "unsure",
    )


def _of_none_waiting(ranks: list[Rank]) -> Finding:
    """Nobody waits for anybody. That is a fault only if all are stuck in a known way."""
    if all(activity_of(rank).cause not in _AT_WORK for rank in ranks):
        finding, *others = by_activity(ranks)
        if not others:
            finding.summary += " No other rank is waiting."
            return replace(finding, confidence="unsure", holds_up=False)
    return _undetermined(
        f"No rank is waiting in communication: {_overview(ranks)}.",
        "This may be slow work and no hang. A later capture that shows the same lines, or ranks "
        "that wait for these, would decide.",
    )


def _of_places(ranks: list[Rank]) -> Finding:
    if len(_places(ranks)) == 1:
        verdict = "Either their sizes differ, a rank is missing here, or the network has stalled."
    else:
        verdict = "Stacks alone do not show who waits for whom: the smaller group may be victims."
    advice = f"{UNDER_WATCH} Without that: {_ALL_STACKS[0].lower()}{_ALL_STACKS[1:]}"
    return _undetermined(f"{sentence(_overview(ranks))} {verdict}", advice)


def _places(ranks: Sequence[Rank]) -> list[list[Rank]]:
    """The ranks by their stack, the largest group first."""
    places: dict[object, list[Rank]] = defaultdict(list)
    for rank in ranks:
        places[stack.outline(rank.main.frames)].append(rank)
    return sorted(places.values(), key=len, reverse=True)


def _place(ranks: Sequence[Rank]) -> str:
    call = waiting_in(ranks[0])
    return f"{subject(ranks)}{f' in {call}' if call else ''}{at(line_of(ranks[0]))}"


def _overview(ranks: Sequence[Rank]) -> str:
    places = _places(ranks)
    clauses = [_place(place) for place in places[:MOST_PLACES]]
    if rest := sum(map(len, places[MOST_PLACES:])):
        clauses.append(f"{rest:,} more elsewhere")
    return listing(clauses)
