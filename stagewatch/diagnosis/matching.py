"""Pairs each call with its counterparts in the other ranks' histories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .evidence import Call
from .job import Channel, Job, Rank, channel_of, is_p2p

Made = tuple[Rank, Call]
# Forms of one collective that meet each other on the wire.
_VARIANT = re.compile(r"_into_tensor|_tensor|_single|_coalesced")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
_BITS = re.compile(r"\d{1,3}")


class Signature(NamedTuple):
    """What the parties to a call must agree on."""

    op: str
    root: int | None
    numel: int | None
    dtype: str | None

    @property
    def bits(self) -> int | None:
        return None if self.numel is None else self.numel * _width(self.dtype)


class Split(NamedTuple):
    """A part of an all-to-all whose two ends disagree on its size, in elements."""

    sender: Made
    sent: int
    receiver: Made
    expected: int

    @property
    def is_own(self) -> bool:
        return self.sender[0] is self.receiver[0]

    @property
    def may_complete(self) -> bool:
        """Gloo lets a message be smaller than the buffer that receives it."""
        (rank, call), (_, other) = self.sender, self.receiver
        short = self.sent * _width(call.dtype) < self.expected * _width(other.dtype)
        return short and call.group not in rank.nccl_groups and not self.is_own


@dataclass(frozen=True)
class Mismatch:
    sides: list[list[Made]]
    """The calls that agree with each other, the largest side first."""
    splits: Sequence[Split] = ()
    """Of an all-to-all. The sides are then the two ends of the first."""

    @property
    def ranks(self) -> list[Rank]:
        return [rank for side in self.sides for rank, _ in side]

    @property
    def first(self) -> Call:
        return self.sides[0][0][1]


@dataclass(frozen=True)
class Meeting:
    """Who has made a call, and who has yet to."""

    made: list[Made]
    absent: list[Rank]


def signature(call: Call) -> Signature:
    op = "p2p" if is_p2p(call) else _VARIANT.sub("", call.op)
    numel = agreed_numel(op, call)
    root = call.peer if op in ROOTED else None
    return Signature(op, root, numel, None if numel is None else call.dtype)


def _width(dtype: str | None) -> int:
    width = _BITS.search(dtype or "")
    return int(width.group()) if width else 8


def agreed_numel(op: str, call: Call) -> int | None:
    """The size that must be equal on all ranks. Gather, scatter and all-to-all have none."""
    if op == "all_gather":
        return call.numel_out
    if op == "reduce_scatter":
        return call.numel_in
    if op in ("p2p", "all_reduce", "broadcast", "reduce"):
        return call.numel_in or call.numel_out
    return None


def other_end(rank: Rank, call: Call) -> Channel:
    if is_p2p(call):
        return call.group, "recv" if call.op == "send" else "send", rank.number, call.tag
    return channel_of(call)


def parties(job: Job, rank: Rank, call: Call) -> list[Rank]:
    """The other ranks that a call needs."""
    if is_p2p(call):
        return [] if call.peer is None else [job[call.peer]]
    return [job[member] for member in rank.members(call) if member != rank.number]


def meet(job: Job, rank: Rank, call: Call) -> Meeting:
    channel, members = other_end(rank, call), rank.members(call)
    made, absent = [(rank, call)], []
    for other in parties(job, rank, call):
        if is_p2p(call) and _counts_differ(rank, other, call):
            found = _any_unfinished_counterpart(other, channel)
            arrived = found is not None
        else:
            found, arrived = _numbered(other, channel, call.seq)
        if found and other.members(found) != members:
            arrived = False
        if not arrived:
            absent.append(other)
        elif found:
            made.append((other, found))
    return Meeting(made, absent)


def _numbered(rank: Rank, channel: Channel, seq: int) -> tuple[Call | None, bool]:
    """The call of this number, and whether it was made: it may have left the recorded history."""
    passed = False
    for call in rank.history(channel):
        if call.seq == seq:
            return call, True
        if call.seq < seq:
            break
        passed = True
    return None, passed


def _counts_differ(rank: Rank, other: Rank, call: Call) -> bool:
    """A receive from any source takes a message without counting it on the sender's channel."""
    receiver = other if call.op == "send" else rank
    return next(receiver.history((call.group, "recv", None, call.tag)), None) is not None


def _any_unfinished_counterpart(rank: Rank, channel: Channel) -> Call | None:
    group, direction, _, tag = channel
    fitting = (channel, (group, direction, None, tag))
    return next((call for call in rank.unfinished if channel_of(call) in fitting), None)


def disagreement(made: Iterable[Made]) -> Mismatch | None:
    """How calls that belong together differ. A size or type that any of them lacks is ignored."""
    signed = [(signature(call), (rank, call)) for rank, call in made]
    unsized = {sign.op for sign, _ in signed if sign.numel is None}
    untyped = {sign.op for sign, _ in signed if sign.dtype is None}
    sides: dict[Signature, list[Made]] = defaultdict(list)
    for (op, root, numel, dtype), entry in signed:
        key = Signature(
            op, root, None if op in unsized else numel, None if op in untyped else dtype
        )
        sides[key].append(entry)
    if len(sides) == 1:
        return _differing_splits(*sides.values())
    return Mismatch(sorted(sides.values(), key=lambda side: (-len(side), side[0][0].number)))


def _differing_splits(made: list[Made]) -> Mismatch | None:
    """The parts of an all-to-all may have any sizes, on which each pair of ranks must agree."""
    ends = []
    for rank, call in made:
        members, sent, expected = rank.members(call), call.sent or (), call.expected or ()
        if 0 < len(sent) == len(expected) == len(members) and rank.number in members:
            ends.append(
                ((rank, call), members.index(rank.number), _width(call.dtype), sent, expected)
            )
    splits = [
        Split(sender, sent[to], receiver, expected[source])
        for sender, source, width, sent, _ in ends
        for receiver, to, other_width, _, expected in ends
        if len(sent) == len(expected) and sent[to] * width != expected[source] * other_width
    ]
    if not splits:
        return None
    splits.sort(key=lambda s: (s.is_own, s.may_complete, s.sender[0].number, s.receiver[0].number))
    return Mismatch([[splits[0].sender], [splits[0].receiver]], splits)


def cannot_complete(mismatch: Mismatch) -> bool:
    """False for calls that differ, yet may finish: backends compare bytes, not types."""
    if mismatch.splits:
        return not all(split.may_complete for split in mismatch.splits)
    leaders = [side[0] for side in mismatch.sides]
    signs = [signature(call) for _, call in leaders]
    rank, call = leaders[0]
    if is_p2p(call) and call.group not in rank.nccl_groups:
        # Gloo lets a message be smaller than the buffer that receives it.
        sent, received = signs if call.op == "send" else reversed(signs)
        return (sent.bits or 0) > (received.bits or 0)
    return len({(sign.op, sign.root, sign.bits) for sign in signs}) > 1


def earlier_mismatches(job: Job, rank: Rank, call: Call) -> tuple[list[Mismatch], int]:
    """The recorded mismatches on a call's channel, oldest first, and how many calls it compared."""
    others = parties(job, rank, call)
    if is_p2p(call) and any(_counts_differ(rank, other, call) for other in others):
        return [], 0
    by_seq: dict[int, list[Made]] = defaultdict(list)
    ends: Sequence[tuple[Rank, Channel]] = [
        (rank, channel_of(call)),
        *((other, other_end(rank, call)) for other in others),
    ]
    for end, channel in ends:
        for earlier in end.history(channel):
            if earlier.seq <= call.seq:
                by_seq[earlier.seq].append((end, earlier))
    # Where histories are cut at different points, a few ranks could make a false majority.
    whole = [made for _, made in sorted(by_seq.items()) if len(made) == len(ends)]
    return list(filter(None, map(disagreement, whole))), len(whole)
