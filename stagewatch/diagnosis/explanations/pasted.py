"""Weighs what logs, reports and dumps say against each other, where no probe was there."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stagewatch.report.model import Party

from .. import frames as stack
from ..evidence import UNNAMED_OP, Bundle, Call, LoggedFault, LoggedRank
from ..findings import Finding
from ..graph import Block, WaitGraph
from ..job import Job, Rank, channel_of, is_p2p
from ..matching import ROOTED
from ..phrases import at, party, sentence, who
from . import exceptions, logged_faults, mismatches, ras_report, timeouts

_NO_DUMP = (
    "If its file was only left out, add it. Otherwise the rank was dead or frozen when the others "
    "wrote theirs: read the end of its log, and `dmesg` on its node."
)
_OLDER_DUMP = (
    "The others completed later calls than its dump shows, which they cannot have done without "
    "it. So that dump is older than theirs, or of an earlier run: compare the files' times."
)
_PHASE = re.compile(r"wrap it in `with stagewatch\.phase[^`]*`")
# A job that went on to make collectives has got over these.
_OF_THE_START = (
    *("too_few_joined", "store_unreachable", "unknown_host"),
    *("port_taken", "lock_held", "retrying"),
)
_BROKEN_LINKS = ("link_error", "protection_error", "peer_gone", "different_sizes")


def explain(bundle: Bundle, job: Job) -> list[Finding]:
    """The findings from logs and NCCL's report. A guess from silence is the last resort."""
    logged, has_stacks = _timed_out(bundle), bool(job.ranks)
    if bundle.gaps:
        # A rank whose last lines are lost only looks as if it were behind.
        logged = [each for each in logged if not (each.absent and each.basis == "nccl_debug")]
    found = [*_of_raised(bundle, job), *timeouts.explain(logged)]
    if bundle.gaps and any(each.basis == "watchdog" for each in logged):
        # The side that looks small may have been the large one.
        found = [_doubted(f) if f.mismatch and f.mismatch[0].op else f for f in found]
    found += ras_report.explain(bundle.ras) if bundle.ras else []
    # Ranks that time out end their connections, and are killed in the end.
    trained = any(each.call and each.call.seq > 1 for each in logged)
    told = [f for f in bundle.faults if not (trained and f.kind in _OF_THE_START)]
    first = [f for f in told if not f.after_timeout or f.kind == "watchdog_stuck"]
    faults = list(logged_faults.explain(first, follows=False))
    found += faults if found else faults[:1]
    if found:
        return found
    # Every rank that is alive gets the dump signal, also one that stayed away.
    excused = {f.rank for f in told if f.rank is not None and f.kind != "dump_signal"}
    excused |= {each.rank for each in bundle.logged if each.exception and each.rank is not None}
    silence = timeouts.of_silence(logged, bundle.world_size, excused, bundle.gaps)
    if silence and silence.cause != "undetermined":
        return [silence]
    rest = [f for f in told if not (silence and _only_follows(f))]
    later = [
        *logged_faults.explain(() if silence else rest, follows=False),
        *logged_faults.explain(rest, follows=True),
    ]
    if later and not has_stacks:
        return later[:1]
    if silence:
        return [silence]
    return [ras_report.of_agreement(bundle.ras)] if bundle.ras and not has_stacks else []


def _only_follows(fault: LoggedFault) -> bool:
    """Whether it says less than the timeouts beside it do."""
    ended = fault.after_timeout and fault.kind in ("peer_gone", "store_gone")
    return ended or fault.kind in ("dump_signal", "call_failed")


def victims(bundle: Bundle) -> list[Party]:
    found = timeouts.victims(_timed_out(bundle))
    return list({(each.rank, each.rank is None and each.pid): each for each in found}.values())


def as_pasted(finding: Finding) -> Finding:
    """Dumps are of one moment, and show only that calls were made, not that they got under way.

    The job did not run under Stagewatch, so its options are of no use.
    """
    guess = finding.cause == "transport_stall"
    advice = _PHASE.sub("raise `timeout` in `init_process_group`", finding.advice)
    return replace(
        finding,
        proof="none",
        confidence="unsure" if guess else finding.confidence,
        advice=advice.replace("with local variables in the report", "under `py-spy dump --locals`"),
    )


def _timed_out(bundle: Bundle) -> list[LoggedRank]:
    """The watchdog logs a work that failed in the same words as one that timed out."""
    if any(f.kind in _BROKEN_LINKS and not f.after_timeout for f in bundle.faults):
        named = (e for e in bundle.logged if e.basis == "watchdog" and e.call)
        if all(e.call and e.call.op == UNNAMED_OP for e in named):
            return [each for each in bundle.logged if each.basis != "watchdog"]
    return bundle.logged


def _doubted(finding: Finding) -> Finding:
    return replace(finding, confidence="unsure")


def _raisers(bundle: Bundle) -> list[LoggedRank]:
    """The ranks with an error of their own, which did not wait for anybody."""
    waited = {each.rank for each in bundle.logged if each.call and each.basis != "nccl_debug"}
    return [
        each
        for each in bundle.logged
        if each.exception and (each.rank is None or each.rank not in waited)
        if not exceptions.is_consequence(each.exception) and not _is_of_distributed(each)
    ]


def _is_of_distributed(logged: LoggedRank) -> bool:
    summary = logged.exception.summary if logged.exception else ""
    marks = ("NCCL", "nccl", "Gloo", "gloo", "Socket Timeout", "monitoredBarrier", "DDP expects")
    others = ("between collectives", "store based barrier", "server socket", "client socket")
    return any(mark in summary for mark in (*marks, *others, "Rendezvous", "Broken pipe"))


def _went_on(logged: LoggedRank, job: Job) -> bool:
    """Whether the rank's stack is in a later call, so it caught the error, perhaps long ago."""
    frames = [] if logged.rank is None else job[logged.rank].main.frames
    in_call = stack.communication(frames) not in (None, "destroy_process_group")
    return in_call and stack.outline(frames) != stack.outline(logged.frames)


def _of_raised(bundle: Bundle, job: Job) -> Iterator[Finding]:
    for logged in _raisers(bundle)[:1]:
        assert logged.exception
        error, place = exceptions.quoted(logged.exception), logged.exception.location
        alike = [
            timeouts.logged_rank(each)
            for each in _raisers(bundle)
            if each.exception and each.exception.location == place
        ]
        yield Finding(
            "hidden_exception",
            sentence(f"{who(alike)} raised {error}{at(place)}"),
            "Fix the exception; the timeouts and lost connections only follow from it.",
            {rank: party(rank, f"raised {error}", place) for rank in alike},
            "unsure" if logged.rank is None or _went_on(logged, job) else "likely",
        )


def _is_outdated(rank: Rank, waiter: Rank, call: Call) -> bool:
    """On gloo a call that failed looks complete too, and one with a root may not need this rank."""
    last = next(rank.history(channel_of(call)), None)
    if last is None or is_p2p(call) or call.group not in waiter.nccl_groups:
        return False
    later = (each for each in waiter.history(channel_of(call)) if each.seq > last.seq)
    return any(each.state == "done" and each.op not in ROOTED for each in later)


def of_unobserved(
    bundle: Bundle, graph: WaitGraph, sinks: Mapping[int, tuple[Rank, Block]]
) -> Iterator[Finding]:
    """Awaited ranks of which there are no stacks: only Flight Recorder's dump, or not even that."""
    absent: dict[Block, list[Rank]] = {}
    for rank, block in sinks.values():
        absent.setdefault(block, []).append(rank)
    for block, ranks in absent.items():
        waiters = [(rank, call) for rank, call in block.waiters if call]
        recorded = [rank for rank in ranks if rank.condition == "live"]
        if not waiters:
            continue
        if recorded:
            earlier = mismatches.first_in_history(graph.job, waiters[:1])
            finding = timeouts.never_joined(recorded, waiters, "never joined")
            if all(_is_outdated(rank, *waiters[0]) for rank in recorded):
                summary = sentence(f"the dump of {who(recorded)} does not fit those of the others")
                finding = Finding("undetermined", summary, _OLDER_DUMP, confidence="unsure")
            yield mismatches.explain(earlier) if earlier else finding
            continue
        finding = timeouts.never_joined(ranks, waiters, "left no dump, and may not have joined")
        if bundle.gaps or len(sinks) >= len(graph.job.by_number):
            advice = " ".join(bundle.gaps) or "Add the dumps of the other ranks."
            summary = finding.summary.replace("left no dump", "gave no readable dump")
            yield Finding("undetermined", summary, advice, confidence="unsure")
        else:
            yield replace(
                finding, cause="rank_exited", advice=_NO_DUMP, confidence="unsure", mismatch=[]
            )
