"""Warnings about a job that still makes progress. Nothing acts on them."""

from collections.abc import Iterator, Sequence
from statistics import median

from stagewatch.protocol.job import Notice
from stagewatch.protocol.ranks import ChannelEnd, Payload, RankPulse

STRAGGLER_WAITS_AT_MOST = 0.25
STRAGGLER_GAP = 0.35


def find_symptoms(pulses: Sequence[RankPulse]) -> list[Notice]:
    """Two notices with the same `data["key"]` are the same finding."""
    return [*_stragglers(pulses), *_disagreements(pulses)]


def _stragglers(pulses: Sequence[RankPulse]) -> Iterator[Notice]:
    """The rank that everyone waits for is the one that never waits."""
    shares = {p.rank: p.waiting_share for p in pulses if p.steady and p.waiting_share is not None}
    if len(shares) < 2:
        return
    usual = median(sorted(shares.values())[1:])
    for rank, share in shares.items():
        if share <= STRAGGLER_WAITS_AT_MOST and usual - share >= STRAGGLER_GAP:
            yield Notice(
                kind="straggler",
                message=f"Rank {rank} is a straggler: step after step, the others wait "
                f"{usual:.0%} of the time, and it waits {share:.0%}. Look at its share of the "
                "work, its data and its hardware.",
                data={"key": f"straggler {rank}", "ranks": [rank]},
            )


def _disagreements(pulses: Sequence[RankPulse]) -> Iterator[Notice]:
    ends = {
        (end.group, end.sender, end.receiver, end.tag, pulse.rank): end
        for pulse in pulses
        for end in pulse.channels
    }
    for (group, sender, receiver, tag, rank), sent in ends.items():
        received = ends.get((group, sender, receiver, tag, receiver))
        if rank == sender and received and (seq := _first_difference(sent, received)):
            yield Notice(
                kind="p2p_mismatch",
                message=f"A send and its receive disagreed but completed, so rank {receiver} may "
                f"be computing on corrupt data. In transfer {seq} between them, rank {sender} "
                f"sent {_describe(sent, seq)}, and rank {receiver} expected "
                f"{_describe(received, seq)}.",
                data={"key": f"p2p_mismatch {sender} {receiver}", "ranks": [sender, receiver]},
            )


def _first_difference(*ends: ChannelEnd) -> int | None:
    """Ends that agree meet each new size and type in the same transfer."""
    first, last = max(end.listed_from for end in ends), min(end.completed for end in ends)
    sent, received = (
        {(p.seq, p.numel, p.dtype) for p in end.payloads if first <= p.seq <= last} for end in ends
    )
    return min((seq for seq, _, _ in sent ^ received), default=None)


def _describe(end: ChannelEnd, seq: int) -> str:
    exact = [payload for payload in end.payloads if payload.seq == seq]
    candidates = exact or [payload for payload in end.payloads if payload.seq < seq]
    if not exact and end.listed_from > 1:
        return "another size or type"
    return " or ".join(map(_spell, candidates))


def _spell(payload: Payload) -> str:
    where = f" ({payload.location})" if payload.location else ""
    return f"{payload.numel:,} × {payload.dtype}{where}"
