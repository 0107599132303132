"""Ranks that keep the others waiting, and why."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median, median_low

from stagewatch.diagnosis.phrases import at_line, listing

from .findings import ADVICE, Finding, cause_and_advice
from .lines import Difference, difference, mix_of
from .timing import LEAST_EXCESS, Timing, mean, mean_share

LEAST_SAMPLED_EXCESS = LEAST_SAVING = 0.15
MORE_CPU = 1.25
STARVED_RATIO, STARVED_EXCESS = 3, 0.2
SLOW_CLOCK = 0.9


def late_ranks(timings: Sequence[Timing]) -> Finding | None:
    """Over all the profiles together. It may rest on a single delay."""
    everyone = set.intersection(*(set(timing.members) for timing in timings))
    if len(everyone) < 2:
        return None
    seconds = [timing.seconds for timing in timings]
    work = {
        rank: sum(t.work[rank] * s for t, s in zip(timings, seconds, strict=True)) / sum(seconds)
        for rank in everyone
    }
    usual = median_low(work.values())
    least = LEAST_SAMPLED_EXCESS if timings[-1].on_device else LEAST_EXCESS
    least = max(least, (max(work.values()) - usual) / 2)
    late = {rank for rank in everyone if work[rank] - usual >= least}
    peers = everyone - late
    theirs = {field: mean_share(timings, peers, field) for field in ("cpu", "queued")}
    late = {rank for rank in late if not _is_noise(timings, rank, work[rank] - usual, theirs)}
    if not late or not victims_of(timings[-1], late):
        return None
    gains = (timing.gain_without(late) * timing.seconds for timing in timings)
    lost = sum(gains) / sum(seconds)
    if lost < LEAST_EXCESS / 2:
        return None
    excess = mean(work[rank] for rank in late) - usual
    finding = explain(timings, late, peers, excess, lost)
    if timings[-1].untimed and not _leaves_its_gpu_idle(finding):
        return None
    is_a_save = finding.activity is not None and finding.activity.kind == "saving"
    return None if is_a_save and excess < LEAST_SAVING else finding


def _leaves_its_gpu_idle(finding: Finding) -> bool:
    """Without timing, a rank also seems late if it merely runs less far ahead of its GPU."""
    on_host = finding.activity is not None and finding.activity.kind not in ("model", "device")
    return on_host or finding.cause == "garbage_collection"


def victims_of(timing: Timing, culprits: Collection[int]) -> dict[int, Sequence[int]]:
    """The ranks that wait for the culprits, directly or not, each with the ranks of that wait."""
    waiters: dict[Sequence[int], list[int]] = defaultdict(list)
    for rank in timing.ranks.values():
        longest = max((waited.seconds for waited in rank.waits), default=0)
        for waited in rank.waits:
            if waited.seconds >= longest / 4:
                waiters[waited.on].append(rank.rank)
    groups = defaultdict(list)
    for members in waiters:
        for member in members:
            groups[member].append(members)
    victims: dict[int, Sequence[int]] = {}
    for late in (queue := sorted(culprits)):
        for members in groups[late]:
            for waiter in waiters.pop(members, []):
                if waiter not in victims and waiter not in culprits:
                    victims[waiter] = members
                    queue.append(waiter)
    return victims


def _is_noise(timings: Sequence[Timing], rank: int, excess: float, peers: dict[str, float]) -> bool:
    """On a crowded host, some rank always gets a little less of the cores."""
    cpu, queued = (mean_share(timings, [rank], field) for field in ("cpu", "queued"))
    if queued - peers["queued"] < excess / 2 or cpu >= MORE_CPU * peers["cpu"]:
        return False
    return excess < STARVED_EXCESS or not _is_starved(cpu, queued, peers["cpu"], peers["queued"])


def _is_starved(cpu: float, queued: float, peers_cpu: float, peers_queued: float) -> bool:
    return queued * peers_cpu > STARVED_RATIO * cpu * (peers_queued + peers_cpu / 5)


def explain(
    timings: Sequence[Timing], late: set[int], peers: set[int], excess: float, lost: float
) -> Finding:
    def both(field: str) -> tuple[float, float]:
        return mean_share(timings, late, field), mean_share(timings, peers, field)

    found = Finding("late", "undetermined", sorted(late), lost, "late", ADVICE["unknown"])
    differs = difference(mix_of(timings, late), mix_of(timings, peers))
    helper = difference(mix_of(timings, late, helpers=True), mix_of(timings, peers, helpers=True))
    if differs:
        found = _on_line(found, differs, helper)
    collected, peers_collected = both("collected")
    if collected - peers_collected >= excess / 2:
        return replace(
            found,
            cause="garbage_collection",
            doing="collecting garbage",
            advice=ADVICE["collection"],
            detail=_against("Collections take", collected, peers_collected),
        )
    explained = differs is not None and differs.extra >= excess / 3
    whole_stage = _is_whole_stage(timings[-1], late)
    if differs and explained:
        own_layers = whole_stage and differs.activity.kind == "model"
        if found.cause != "slow_code" or (differs.is_own_code and not own_layers):
            return found
    found = _by_hardware(timings, found, both("cpu"), both("queued"), excess, peers)
    if found.cause != "slow_device" and whole_stage:
        return replace(found, cause="unbalanced_stages", advice=ADVICE["stages"])
    if found.cause != "slow_device" and timings[-1].on_device and not explained:
        detail = (
            "The rank's Python is no later than its peers': its GPU is slower, or has more to do."
        )
        advice = f"{ADVICE['gpu']} {ADVICE['more work']}"
        doing = "waiting for its GPU"
        return Finding("late", "slow_device", found.culprits, lost, doing, advice, detail=detail)
    return found


def _on_line(found: Finding, differs: Difference, helper: Difference | None) -> Finding:
    cause, advice = cause_and_advice(
        differs.activity, "own code" if differs.is_own_code else "more work"
    )
    found = replace(
        found,
        cause=cause,
        advice=advice,
        doing=differs.activity.doing,
        line=differs.line,
        activity=differs.activity,
        detail=_against("That line takes", differs.share, differs.peers_share),
    )
    if helper is None or helper.extra < differs.extra / 3:
        return found
    if differs.activity.awaits_helper:
        detail = _against(f"The wait for that{at_line(differs.line)} takes", *_shares(differs))
        return replace(found, line=helper.line, activity=helper.activity, detail=detail)
    note = (
        f"Another thread or process of the culprit is{at_line(helper.line)} for {helper.share:.0%} "
        "of the time. It may hold a lock, such as Python's own."
    )
    return replace(found, notes=[note])


def _by_hardware(
    timings: Sequence[Timing],
    found: Finding,
    cpu: tuple[float, float],
    queued: tuple[float, float],
    excess: float,
    peers: set[int],
) -> Finding:
    """The code is the same as the peers'."""
    slow = replace(found, cause="slow_device", doing="running the same code more slowly")
    if faults := _gpu_faults(timings[-1], found.culprits[0], peers):
        return replace(slow, advice=ADVICE["gpu"], detail=faults, line=None, activity=None)
    if timings[-1].on_device or cpu[0] >= MORE_CPU * cpu[1]:
        return found
    if queued[0] - queued[1] >= excess / 2:
        detail = _against("Waiting for a free core takes", *queued)
        return replace(slow, advice=ADVICE["cpu"], detail=detail)
    computes = found.activity is not None and found.doing == "computing"
    if computes and cpu[0] >= excess and not found.notes:
        detail = "It uses no more CPU time than its peers, so it may be paused or throttled."
        return replace(slow, advice=ADVICE["cpu"], detail=detail)
    return found


def _gpu_faults(timing: Timing, rank: int, peers: set[int]) -> str:
    if (gpu := timing.gpu(rank)) is None:
        return ""
    others = [other for peer in peers if (other := timing.gpu(peer))]
    clocks = [other.clock_mhz for other in others if other.clock_mhz]
    faults = []
    if gpu.clock_mhz and clocks and gpu.clock_mhz < SLOW_CLOCK * median(clocks):
        faults.append(f"runs at {gpu.clock_mhz:,} MHz (its peers at {median(clocks):,.0f})")
    # Under full load, healthy GPUs are held at their power limit too.
    reasons = [r for r in gpu.throttled if faults or all(r not in o.throttled for o in others)]
    if reasons:
        faults.append(f"is throttled by {listing(reasons)}")
    if len(gpu.other_pids) > min((len(other.other_pids) for other in others), default=0):
        faults.append(f"is also used by pid {listing(map(str, gpu.other_pids))}")
    return f"GPU {gpu.index} of {timing.nodes[rank].host} {listing(faults)}." if faults else ""


def _is_whole_stage(timing: Timing, late: set[int]) -> bool:
    """Whether the ranks are in a pipeline, and all that share their part of the model are late."""
    waits = [waited for rank in late for waited in timing.ranks[rank].waits]
    if not any(waited.is_transfer for waited in waits):
        return False
    stages = {timing.ranks[rank].stage for rank in late}
    if None not in stages:
        return all(n in late for n, rank in timing.ranks.items() if rank.stage in stages)
    chain = timing.chain(late)
    groups = {w.on for w in waits if not w.is_transfer and len(w.on) < timing.profile.world_size}
    return all(member in chain for members in groups for member in members)


def _shares(differs: Difference) -> tuple[float, float]:
    return differs.share, differs.peers_share


def _against(what: str, share: float, peers: float) -> str:
    return f"{what} {share:.0%} of the time there, against {peers:.0%} on the other ranks."
