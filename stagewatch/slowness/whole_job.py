"""Slowness with no one rank to blame: all are late in turn, or all are slower than they were."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from .activities import CAUSES
from .evidence import Usual
from .findings import ADVICE, Finding, cause_and_advice
from .lines import Mix, by_kind, difference, mix_of
from .timing import Numbers, Rounds, Timing, mean, mean_share

LEAST_COLLECTION = 0.12
LEAST_IN_TURNS, LEAST_UNEXPLAINED_TURNS = 0.2, 0.3
"""Ordinary noise makes ranks take turns too."""
LEAST_DECLINE, LEAST_UNEXPLAINED_DECLINE = 0.13, 0.2
SAME_CALLS = 0.8
NEW_CODE = 0.1
"""A function with less of the work than this was no main part of the step."""
CROWDED = 0.25
"""Seconds spent waiting for a core, for each on one."""


def collections(timings: Sequence[Timing]) -> Finding | None:
    """Each rank collects at steps of its own, and every time all the others wait."""
    lost = mean(
        t.rounds.gain(t.rounds.worked - t.rounds.collected)
        if t.rounds
        else max(t.share(rank, "collected") for rank in t.members)
        for t in timings
    )
    if lost < LEAST_COLLECTION:
        return None
    shares = {rank: mean_share(timings, [rank], "collected") for rank in timings[-1].members}
    most = max(shares.values())
    culprits = [rank for rank, share in shares.items() if share >= most / 3]
    asked = [a for a in mix_of(timings, culprits) if a.line and "collect(" in (a.line.source or "")]
    found = Finding(
        "turns", "garbage_collection", culprits, lost, "collecting garbage", ADVICE["collection"]
    )
    found.detail = f"Collections take up to {most:.0%} of a rank's own time."
    if asked:
        found.line, found.activity = asked[0].line, asked[0]
    return found


def turns(timings: Sequence[Timing]) -> Finding | None:
    rounds = [timing.rounds for timing in timings if timing.rounds]
    if len(rounds) < len(timings):
        return None
    ranks = timings[-1].members
    usual = [np.median(each.worked, axis=0, keepdims=True) for each in rounds]
    lost = mean(each.gain(level) for each, level in zip(rounds, usual, strict=True))
    latest = np.concatenate([each.worked.argmax(axis=0) for each in rounds])
    delays = np.concatenate(
        [each.worked.max(axis=0) - level[0] for each, level in zip(rounds, usual, strict=True)]
    )
    if np.bincount(latest, delays).max() > 0.7 * delays.sum():  # It is mostly one rank.
        return None
    beyond_noise = lost - 2 * mean_share(timings, ranks, "queued")
    if beyond_noise < LEAST_IN_TURNS:
        return None
    mix = mix_of(timings, ranks)
    kinds = by_kind(mix)
    kind = max(CAUSES, key=lambda kind: kinds[kind])
    if kinds[kind] >= 0.75 * _share_late(rounds, delays):
        mix = {activity: share for activity, share in mix.items() if activity.kind == kind}
    elif beyond_noise < LEAST_UNEXPLAINED_TURNS:
        return None
    return _at_main_line(
        Finding("turns", "undetermined", ranks, lost, "late", ""), mix, "more work"
    )


def _share_late(rounds: Sequence[Rounds], delays: Numbers) -> float:
    """Of a rank's own time, what goes into delays like those that cost the job most."""
    least = np.average(delays, weights=delays) / 2
    beyond = [each.worked - np.median(each.worked, axis=0) for each in rounds]
    return mean(
        float(late[late >= least].sum()) / len(late) / each.seconds
        for each, late in zip(rounds, beyond, strict=True)
    )


def usual_of(timings: Sequence[Timing]) -> Usual:
    last = timings[-1]
    ranks, nodes = last.members, [node for t in timings for node in t.profile.nodes]
    calls: Counter[str] = Counter()
    for node in nodes:
        calls.update(node.calls)
    total = max(calls.total(), 1)
    places: dict[str, float] = defaultdict(float)
    for activity, share in mix_of(timings, ranks).items():
        places[activity.place] += share
    queued = mean_share(timings, ranks, "queued")
    stepping = [t.ranks[t.members[0]] for t in timings]
    alike = len({rank.step_work for rank in stepping}) == 1
    return Usual(
        pace=total / len(ranks) / sum(timing.seconds for timing in timings),
        calls={line: count / total for line, count in calls.items()},
        elements=sum(node.elements for node in nodes) / total,
        places=places,
        work=mean_share(timings, ranks, "worked"),
        communication=mean(split.communication for t in timings for split in t.split),
        queued=queued,
        crowded=queued > CROWDED * mean_share(timings, ranks, "cpu"),
        step_seconds=mean(rank.step_seconds or 0 for rank in stepping) or None,
        step_work=stepping[0].step_work if alike else None,
        clock_mhz=mean(g.clock_mhz for n in nodes for g in n.gpus if g.ranks and g.clock_mhz)
        or None,
    )


def is_comparable(before: Usual, now: Usual) -> bool:
    """Not so an evaluation, which makes other calls, or steps of another size."""
    shared = sum(min(share, now.calls.get(line, 0)) for line, share in before.calls.items())
    return shared >= SAME_CALLS and before.step_work == now.step_work


def decline(timings: Sequence[Timing], before: Usual) -> Finding | None:
    """A curriculum or a ramp-up gives the model more to do, so the model's own time is the
    yardstick, unless the job tells that its steps are as large as they were."""
    now, ranks = usual_of(timings), timings[-1].members
    slower = 1 - now.pace / before.pace
    if before.step_seconds and now.step_seconds and now.step_work:
        slower = 1 - before.step_seconds / now.step_seconds
    if slower <= 0 or not is_comparable(before, now):
        return None
    found = Finding("decline", "slow_device", ranks, slower, "running more slowly", ADVICE["gpu"])
    growth = {place: _growth(before, now, place) for place in now.places if before.places}
    place = max(growth, key=lambda place: growth[place], default="")
    if growth.get(place, 0) - max(0, now.queued - before.queued) >= LEAST_DECLINE:
        found.lost_share = growth[place]
        found.detail = (
            f"That function takes {now.places[place]:.0%} of the time, and took "
            f"{before.places.get(place, 0):.0%}."
        )
        mix = {a: share for a, share in mix_of(timings, ranks).items() if a.place == place}
        return _at_main_line(found, mix, "own code")
    if slower < LEAST_DECLINE:
        return None
    if before.clock_mhz and now.clock_mhz and now.clock_mhz < 0.85 * before.clock_mhz:
        reasons = {r for node in timings[-1].profile.nodes for g in node.gpus for r in g.throttled}
        why = f", throttled by {' and '.join(sorted(reasons))}" if reasons else ""
        found.lost_share = min(slower, 1 - now.clock_mhz / before.clock_mhz)
        found.detail = (
            f"The GPUs ran at {before.clock_mhz:,.0f} MHz, and now at {now.clock_mhz:,.0f}{why}."
        )
        return found
    if now.crowded and not timings[-1].on_device:
        return None
    linked = now.communication - before.communication * now.work / max(before.work, 1e-9)
    if linked >= LEAST_UNEXPLAINED_DECLINE and now.elements <= 1.05 * before.elements:
        detail = (
            f"Calls of the same sizes take {now.communication:.0%} of the time, and took "
            f"{before.communication:.0%}."
        )
        lost, doing = min(slower, linked), "communicating"
        return Finding("decline", "slow_link", ranks, lost, doing, ADVICE["link"], detail=detail)
    if now.step_work and now.step_seconds and slower >= LEAST_UNEXPLAINED_DECLINE:
        found.advice = ADVICE["gpu" if timings[-1].on_device else "cpu"]
        found.detail = (
            f"Steps of the same size take {now.step_seconds:.3g} s, and took "
            f"{before.step_seconds:.3g} s."
        )
        return found
    return None


def _growth(before: Usual, now: Usual, place: str) -> float:
    """The share of the time by which a place has outgrown both itself and the other work."""
    was, share = before.places.get(place, 0), now.places[place]
    kind = place.partition(" ")[0]
    if kind == "model" or (kind == "code" and was > NEW_CODE * before.work):
        return 0.0
    others = max(now.work - share, 0) / max(before.work - was, 0.01)
    return share - was * max(others, now.pace / before.pace)


def _at_main_line(found: Finding, mix: Mix, otherwise: str) -> Finding:
    found.advice = ADVICE["unknown"]
    if main := difference(mix, {}):
        found.cause, found.advice = cause_and_advice(main.activity, otherwise)
        found.doing, found.line, found.activity = main.activity.doing, main.line, main.activity
    return found
