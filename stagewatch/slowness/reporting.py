"""Puts profiles, and what was found in them, into a report."""

from collections import defaultdict
from collections.abc import Sequence

from stagewatch.diagnosis import frames as stack
from stagewatch.diagnosis.phrases import at_line, location, sentence
from stagewatch.report.model import Party, Report, StackFrame, StackGroup, Wait
from stagewatch.report.wording import duration, named

from .findings import Finding
from .late_ranks import victims_of
from .timing import Timing, mean

MOST_NOTES = 10
MOST_WAITS = 64


def write_report(timings: Sequence[Timing], finding: Finding | None, *, asked: bool) -> Report:
    last = timings[-1]
    report = Report(
        trigger="profile" if asked else "slowdown",
        cause="undetermined",
        confidence="unsure",
        summary=_overview(last),
        advice="",
        step=max(
            (rank.step for rank in last.ranks.values() if rank.step is not None), default=None
        ),
        lost_share=0,
        profiled_seconds=round(sum(timing.seconds for timing in timings if timing.ranks), 1),
        split=last.split,
        notes=_gaps(last),
    )
    if finding is None:
        return report
    report.cause, report.advice = finding.cause, finding.advice
    report.lost_share = round(min(finding.lost_share, 1), 3)
    report.confidence = "unsure" if asked or finding.cause == "undetermined" else "likely"
    report.summary = _summary(last, finding)
    report.notes = finding.notes + report.notes
    report.culprits = [_party(last, rank, finding.doing) for rank in finding.culprits]
    for culprit in report.culprits:
        culprit.location = location(finding.line)
        culprit.source = finding.line.source if finding.line else None
    if finding.activity:
        frames = [
            StackFrame(
                function=frame.function,
                file=frame.file,
                line=frame.line,
                source=frame.source,
                kind="user" if stack.is_user(frame) else "library",
            )
            for frame in finding.activity.frames
        ]
        ranks = finding.culprits
        report.stacks = [StackGroup(ranks=ranks, count=len(ranks), culprit=True, frames=frames)]
    if finding.shape == "late":
        _add_victims(report, last, set(finding.culprits))
    return report


def _summary(timing: Timing, finding: Finding) -> str:
    cost = f"{finding.lost_share:.0%} of the job's time"
    one = len(finding.culprits) == 1
    stages = {timing.ranks[rank].stage for rank in finding.culprits}
    in_pipeline = len({rank.stage for rank in timing.ranks.values()}) > 1
    stage = f" (stage {stages.pop()})" if in_pipeline and len(stages) == 1 else ""
    who = named("rank", finding.culprits, limit=4) + stage
    opening = {
        "late": f"{who} {'keeps' if one else 'keep'} the others waiting, which costs {cost}",
        "turns": f"{who} {'is' if one else 'are each'} late now and then, which costs {cost}",
        "decline": f"the whole job has become slower, which costs {cost}",
    }[finding.shape]
    parts = [sentence(opening)]
    if finding.cause == "unbalanced_stages":
        parts.append(f"{'Its' if one else 'Their'} stage has more to do than the others.")
    if finding.line or finding.cause not in ("undetermined", "unbalanced_stages"):
        they = "Its ranks are" if finding.shape == "decline" else "It is" if one else "They are"
        parts.append(f"{they} {finding.doing}{_where(finding)}.")
    return " ".join([*parts, finding.detail]).strip()


def _where(finding: Finding) -> str:
    """The line may be in a helper, whose caller says more."""
    own = [f for f in finding.activity.frames if stack.is_user(f)] if finding.activity else []
    callers = own[own.index(finding.line) + 1 :] if finding.line in own else own
    caller = next((frame.function for frame in callers if not frame.function.startswith("<")), "")
    return at_line(finding.line) + (f", called from {caller}" if finding.line and caller else "")


def _overview(timing: Timing) -> str:
    if not timing.ranks:
        return "No rank could be profiled."
    shares = ", ".join(
        f"{mean(getattr(split, field) for split in timing.split):.0%} {name}"
        for field, name in (
            ("compute", "computing"),
            ("communication", "communicating"),
            ("waiting", "waiting for peers"),
            ("data", "loading data"),
            ("saving", "saving"),
        )
    )
    verdict = "No rank keeps the others waiting again and again."
    if not timing.is_enough:
        verdict = "They made too few calls to be compared; profile for longer."
    if timing.profile.world_size == 1:
        verdict = ""
    return f"In {duration(timing.seconds)}, the ranks spent {shares}. {verdict}".strip()


def _gaps(timing: Timing) -> list[str]:
    notes = list(dict.fromkeys(note for node in timing.profile.nodes for note in node.notes))
    if missing := set(range(timing.profile.world_size)) - timing.ranks.keys():
        notes.insert(0, f"There is no profile of {named('rank', missing)}.")
    if timing.untimed:
        notes.append(
            "The GPUs' waits were sampled, and their communication counts as computing. Run with "
            "TORCH_NCCL_ENABLE_TIMING=1 to tell the two apart, and to find a slow GPU."
        )
    elif timing.on_device:
        notes.append("The GPUs' waits were sampled, and include communication beside computing.")
    return notes[:MOST_NOTES]


def _party(timing: Timing, number: int, doing: str) -> Party:
    rank = timing.ranks[number]
    host = timing.nodes[number].host
    return Party(rank=number, host=host, pid=rank.pid, stage=rank.stage, doing=doing)


def _add_victims(report: Report, timing: Timing, culprits: set[int]) -> None:
    victims = victims_of(timing, culprits)
    # Each was reached through the first of its group's members that is known to be late.
    order = {rank: index for index, rank in enumerate([*sorted(culprits), *victims])}
    waiters: dict[Sequence[int], list[int]] = defaultdict(list)
    for victim, members in victims.items():
        waiters[members].append(victim)
    for members, ranks in waiters.items():
        first = min(members, key=lambda member: order.get(member, len(order)))
        awaited = sorted(culprits.intersection(members)) or [first]
        call = "transfers" if len(members) == 1 else "collectives"
        if len(report.waits) < MOST_WAITS:
            report.waits.append(Wait(ranks=ranks, on=awaited, call=call))
        doing = f"waiting in {call} for {named('rank', awaited)}"
        report.victims += (_party(timing, rank, doing) for rank in ranks)
    report.victims.sort(key=lambda victim: victim.rank or 0)
