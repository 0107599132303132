"""When to profile a job, and when its profiles are worth a report."""

from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

from pydantic import Field

from stagewatch.protocol.ranks import RankPulse
from stagewatch.report.model import Report

from .activities import Activities
from .evidence import LONG_STRETCHES, Measured, Profile, Profiles, Usual
from .findings import Finding
from .late_ranks import late_ranks
from .reporting import write_report
from .timing import Timing
from .whole_job import collections, decline, is_comparable, turns, usual_of

SHORTEST, LONGEST_ROUTINE, LONGEST = 10.0, 40.0, 320.0
"""Seconds of one profile."""
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_REST = 10.0, 1800.0, 300.0
LATE_SECONDS = 45.0
"""How long after its end a node's profile is still waited for."""
SLOWER_PACE = 0.88
MOST_PROFILES = 4
AGREEMENT = 0.15
"""Two profiles whose lost shares differ by more may have seen a slowdown begin."""
RECURRING_PART = 0.25
"""Of the lost time, this much must lie outside the longest stretches of work."""
CALM_PROFILES = 3
WHOLE_JOB = -1


class Schedule(Measured):
    """A job is profiled ever more rarely, and at once when its pace drops."""

    seconds: float = SHORTEST
    """How long it takes to see enough of the job."""
    follow_up: float | None = None
    """The length of the profile that is wanted now."""
    pause: float = 0
    rest: float = 0
    """The least time between two profiles. It grows while the pace drops for no fault."""
    told: list[int] = Field(default_factory=list)
    """The culprits that have been reported."""
    calm: int = 0

    def due(self, since_last: float, pace: float | None) -> float | None:
        """The length of the profile to take now. `pace` is as in `RankPulse`."""
        if pace is None:
            return None
        if self.follow_up:
            return self.follow_up
        if since_last >= self.pause:  # The longer ones see what happens only now and then.
            return max(self.seconds, min(2 * self.pause, LONGEST_ROUTINE))
        return self.seconds if pace < SLOWER_PACE and since_last >= self.rest else None


class Step(NamedTuple):
    schedule: Schedule
    kept: Profiles
    overview: Report
    """On the newest profile, for the run's page."""
    slowdown: tuple[Report, Profiles] | None = None


def pace_of(pulses: Iterable[RankPulse]) -> float | None:
    """Ranks keep step with each other, so those of one node speak for the job."""
    return next((pulse.pace for pulse in pulses if pulse.pace is not None), None)


def report_on(profile: Profile, usual: Usual | None = None) -> Report:
    """For a profile that somebody asked for."""
    return _overview(Timing(profile, Activities()), usual)


def advance(schedule: Schedule, kept: Profiles, profile: Profile, since_last: float) -> Step:
    """Take in a profile that began so many seconds after the end of the one before."""
    activities, usual = Activities(), kept.usual
    profiles = [*kept.profiles, profile]
    timings = [Timing(each, activities) for each in profiles]
    newest, after = timings[-1], schedule.model_copy(update={"follow_up": None})
    overview = _overview(newest, usual)
    if not newest.is_enough:
        if profile.world_size > 1 and schedule.seconds < LONGEST:
            after.seconds = min(2 * schedule.seconds, LONGEST)
            after.pause, after.rest = max(schedule.pause, FIRST_PAUSE), FIRST_PAUSE
        else:  # No longer one would see more.
            after.pause = after.rest = min(max(2 * schedule.pause, after.seconds), LONGEST_PAUSE)
        return Step(after, Profiles(usual=usual), overview)

    suspicion = _find([newest], usual) or (_find(timings, usual) if kept.profiles else None)
    slowdown = None
    if suspicion and not _names(suspicion) <= set(schedule.told):
        if verdict := _verdict(timings, usual):
            finding, count = verdict
            report = write_report(timings[-count:], finding, asked=False)
            if not _names(finding) <= set(schedule.told):
                slowdown = report, Profiles(profiles=profiles[-count:], usual=usual)
            after.told = sorted({*schedule.told, *_names(finding)})
        elif len(profiles) < MOST_PROFILES:
            # A short one confirms most findings, and a long one what comes only now and then.
            longest = max(round(timing.seconds) for timing in timings if timing.ranks)
            after.follow_up = max(schedule.seconds, longest * bool(kept.profiles))
            return Step(after, Profiles(profiles=profiles, usual=usual), overview)

    after.calm = 0 if suspicion else schedule.calm + 1
    if after.calm >= CALM_PROFILES:
        after.told = []
    if since_last >= schedule.pause:
        after.pause = min(max(2 * schedule.pause, FIRST_PAUSE), LONGEST_PAUSE)
        after.rest = schedule.rest / 2
    else:
        after.rest = min(max(2 * schedule.rest, FIRST_PAUSE), LONGEST_REST)
    after.pause = max(after.pause, FIRST_PAUSE)
    after.seconds = max(SHORTEST, schedule.seconds * 0.75)
    if not suspicion:
        now = usual_of([newest])
        if usual is None or now.pace > usual.pace or not is_comparable(usual, now):
            usual = now
    return Step(after, Profiles(usual=usual), overview, slowdown)


def _overview(timing: Timing, usual: Usual | None) -> Report:
    finding = _find([timing], usual) if timing.is_enough else None
    if finding and not _recurs([timing], finding):
        finding = None
    return write_report([timing], finding, asked=True)


def _find(timings: Sequence[Timing], usual: Usual | None) -> Finding | None:
    late, collecting = late_ranks(timings), collections(timings)
    if late and collecting and late.cause == "garbage_collection":
        return collecting if collecting.lost_share > late.lost_share + AGREEMENT else late
    return late or collecting or turns(timings) or (decline(timings, usual) if usual else None)


def _verdict(timings: Sequence[Timing], usual: Usual | None) -> tuple[Finding, int] | None:
    """A finding that two profiles show apart, and how many of the newest it rests on."""
    apart = [_find([timing], usual) for timing in timings]
    shares = [finding.lost_share if finding else 0 for finding in apart]
    counts = [2] if len(timings) >= 2 and abs(shares[-1] - shares[-2]) <= AGREEMENT else []
    for count in [*counts, len(timings)] if len(timings) > 2 else counts:
        if finding := _find(timings[-count:], usual):
            alike = [f for f in apart[-count:] if f and _names(f) & _names(finding)]
            if len(alike) >= 2 and _recurs(timings[-count:], finding):
                return finding, count
    return None


def _recurs(timings: Sequence[Timing], finding: Finding) -> bool:
    """Whether it is more than two pauses, as for a save or an evaluation."""
    lost, stretches = 0.0, list[float]()
    for timing in timings:
        present = [rank for rank in finding.culprits if rank in timing.work]
        longest = {rank: max(timing.ranks[rank].longest, default=0) for rank in timing.members}
        worst = max(present, key=longest.__getitem__, default=timing.members[0])
        if finding.shape == "late":
            lost += (timing.work[worst] - median_low(timing.work.values())) * timing.seconds
            usual = median_low(longest.values())
        else:
            lost, usual = lost + finding.lost_share * timing.seconds, 0
        stretches += (max(0, stretch - usual) for stretch in timing.ranks[worst].longest)
    stretches.sort(reverse=True)
    # Where all ranks pause, only their own other stretches tell how long one usually is.
    level = 0 if finding.shape == "late" else min(stretches[: LONG_STRETCHES + 1], default=0)
    paused = sum(stretch - level for stretch in stretches[:LONG_STRETCHES])
    return lost - paused >= RECURRING_PART * lost


def _names(finding: Finding) -> set[int]:
    return set(finding.culprits) if finding.shape == "late" else {WHOLE_JOB}
