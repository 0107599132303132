"""Turns evidence into a report.

Histories come first: they give the wait-for graph, whose cycles and sinks are the culprits. Only
then are the culprits' stacks read. Stacks alone decide only where there are no histories.
"""

import re
from dataclasses import replace

from stagewatch.report.model import Party, Report
from stagewatch.report.wording import counted, named

from . import details, post_mortem, proof
from .blocking_calls import Blocking, latest_calls
from .collector import collector_paused
from .evidence import Bundle, Capture
from .explanations import (
    awaited_ranks,
    deadlocks,
    deaths,
    exits,
    losses,
    membership,
    pasted,
    stacks_alone,
    stuck_calls,
)
from .findings import Finding, deepest_first
from .graph import WaitGraph
from .job import Job, Rank, arrange
from .phrases import sentence, subject
from .stacks import group_stacks

MOST_NOTED_FINDINGS = 5
MOST_LOGS = 8


@collector_paused()
def diagnose(bundle: Bundle) -> Report:
    """The report on the newest capture. It is `confirmed` only if the hang is proven."""
    capture = bundle.captures[-1] if bundle.captures else Capture()
    job = arrange(capture, bundle.world_size)
    if (graph := post_mortem.rewind(job)) and (findings := deaths.explain(graph, job)):
        findings = proof.discounted(findings, graph)
        report = _report(bundle, capture, graph, *deepest_first(findings))
        return report if capture.stalled_seconds is not None else as_crash(report)
    graph = WaitGraph(job)
    if capture.stalled_seconds is None and not bundle.pasted:
        findings = list(losses.explain(capture, job, awaited=()))
        if not findings:
            return _snapshot(capture, job)
    else:
        findings = _findings(bundle, capture, graph)
    leading, further = deepest_first(findings)
    report = _report(bundle, capture, graph, leading, further)
    _try_to_prove(report, bundle, graph, leading)
    return report


def as_crash(report: Report) -> Report:
    """The job has died of what the report says."""
    ended = {"trigger": "crash", "status": "confirmed", "holding_up": False, "awaits_proof": False}
    advice = report.advice.replace("hang again", "fail again")
    return report.model_copy(update={**ended, "advice": advice})


def _findings(bundle: Bundle, capture: Capture, graph: WaitGraph) -> list[Finding]:
    if duplicates := list(membership.duplicate_ranks(graph.job)):
        return duplicates
    job, sinks = graph.job, graph.sinks()
    unobserved = {n: sink for n, sink in sinks.items() if bundle.pasted and not sink[0].threads}
    findings = [
        *deadlocks.explain(graph),
        *losses.explain(capture, job, awaited=sinks),
        *awaited_ranks.explain(graph, {n: sinks[n] for n in sinks.keys() - unobserved.keys()}),
        *pasted.of_unobserved(bundle, graph, unobserved),
    ]
    findings = findings or list(stuck_calls.explain(graph, capture)) or list(exits.explain(job))
    findings = findings or _of_polling(job)
    logged = pasted.explain(bundle, job)
    if not findings and (job.ranks or not logged):
        findings = stacks_alone.explain(job)
    if bundle.pasted:
        findings = list(map(pasted.as_pasted, findings))
    return logged + proof.discounted(findings, graph)


def _of_polling(job: Job) -> list[Finding]:
    """Nobody is blocked, but ranks may be polling their newest calls. That is only a guess."""
    graph = WaitGraph(
        job, lambda rank: Blocking(latest_calls(rank) if rank.condition == "live" else [])
    )
    if not any(blocking.calls for blocking in graph.blocking.values()):
        return []
    findings = [*deadlocks.explain(graph), *awaited_ranks.explain(graph, graph.sinks())]
    return [replace(f, confidence="unsure", holds_up=False, proof="none") for f in findings]


def _report(
    bundle: Bundle,
    capture: Capture,
    graph: WaitGraph,
    leading: list[Finding],
    further: list[Finding],
) -> Report:
    job, first = graph.job, leading[0]
    culprits = {rank: party for f in reversed(leading) for rank, party in f.culprits.items()}
    blamed = sorted(culprits, key=lambda rank: rank.number)
    victims = _victims(bundle, graph, culprits)
    holds_up = bundle.builtin_trainer or any(f.holds_up for f in (*leading, *further))
    others = [f for f in (*leading, *further) if _is_news(f, first)]
    return Report(
        cause=first.cause,
        confidence=first.confidence,
        summary=_summary(first, leading, blamed, victims),
        advice=first.advice,
        culprits=[culprits[rank] for rank in blamed],
        victims=victims,
        waits=details.waits(graph),
        stacks=group_stacks(job, culprits),
        mismatch=first.mismatch,
        exceptions=details.shown_exceptions(list(dict.fromkeys([*blamed, *job.ranks]))),
        notes=[
            *first.notes,
            *(finding.summary for finding in others[:MOST_NOTED_FINDINGS]),
            *(gap for gap in bundle.gaps if gap not in first.advice),
            *bundle.notes,
            *details.evidence_notes(capture, job),
        ],
        logs={r.number: r.evidence.log_tail for r in blamed[:MOST_LOGS] if r.evidence.log_tail},
        step=details.usual_step(job),
        stalled_seconds=capture.stalled_seconds,
        at_exit=first.at_exit,
        holding_up=holds_up,
        held_up_seconds=_held_up_seconds(bundle, capture, graph) if holds_up else 0,
    )


def _victims(bundle: Bundle, graph: WaitGraph, culprits: dict[Rank, Party]) -> list[Party]:
    seen = details.victims(graph, culprits)
    known = {party.rank for party in (*seen, *culprits.values())}
    blamed = {party.pid for party in culprits.values() if party.rank is None}
    return seen + [
        party
        for party in pasted.victims(bundle)
        if (party.pid not in blamed if party.rank is None else party.rank not in known)
    ]


def _is_news(finding: Finding, first: Finding) -> bool:
    """False for the first finding's fault on further ranks, as in the rest of a tensor group."""
    places = [{party.location for party in f.culprits.values()} for f in (finding, first)]
    repeats = finding.cause == first.cause and places[0] == places[1]
    return not repeats and finding.cause != "undetermined"


def _summary(
    first: Finding, leading: list[Finding], blamed: list[Rank], victims: list[Party]
) -> str:
    if others := [rank for rank in blamed if rank not in first.culprits]:
        news = [finding for finding in leading if _is_news(finding, first)]
        more = f"{subject(others, 'has', 'have')} {'another' if news else 'the same'} fault"
        return f"{first.summary} {news[0].summary if len(news) == 1 else sentence(more)}"
    if not victims or not blamed or first.mismatch or first.proof != "none":
        return first.summary
    numbers = [victim.rank for victim in victims if victim.rank is not None]
    waiting = counted(len(victims), "other process")
    if len(numbers) == len(victims):
        waiting = named("rank", numbers) if len(numbers) <= 3 else counted(len(numbers), "rank")
    if re.search(rf"\b{waiting}(?!\w|-|, \d)", first.summary, re.IGNORECASE):
        return first.summary
    verb = "is" if len(victims) == 1 else "are"
    return f"{first.summary} {sentence(f'{waiting} {verb} kept waiting')}"


def _held_up_seconds(bundle: Bundle, capture: Capture, graph: WaitGraph) -> float:
    """A job may have computed in silence for most of its stall before any rank began to wait."""
    stalled = capture.stalled_seconds or 0
    ages = [call.age for blocking in graph.blocking.values() for call in blocking.calls if call.age]
    return min(stalled, max(ages)) if ages and not bundle.builtin_trainer else stalled


def _try_to_prove(report: Report, bundle: Bundle, graph: WaitGraph, leading: list[Finding]) -> None:
    provable = [f for f in leading[:MOST_NOTED_FINDINGS] if f.proof != "none"]
    obstacles = [proof.obstacle(finding, graph) for finding in provable]
    clear = [finding for finding, found in zip(provable, obstacles, strict=True) if not found]
    if provable and not clear:
        report.notes.insert(0, f"Not proven, because {obstacles[0]}.")
    if not clear:
        return
    before = arrange(bundle.captures[-2], bundle.world_size) if len(bundle.captures) > 1 else None
    if before and any(proof.persists(finding, graph.job, before) for finding in clear):
        report.status, report.confidence = "confirmed", "proven"
    else:
        report.awaits_proof = True


def _snapshot(capture: Capture, job: Job) -> Report:
    return Report(
        status="recovered",
        trigger="dump",
        cause="undetermined",
        confidence="unsure",
        summary=f"These are the stacks of {counted(len(job.ranks), 'rank')}, taken on request. "
        "The job was not stalled.",
        advice="Nothing needs doing. Ranks that are caught in communication are only passing.",
        stacks=group_stacks(job, ()),
        notes=list(details.evidence_notes(capture, job)),
        step=details.usual_step(job),
    )
