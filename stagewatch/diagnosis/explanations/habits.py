"""Finds the ranks that left their own routine.

This is only ever a hint: the first evaluation of a run breaks the routine too.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from itertools import pairwise

from ..evidence import Call
from ..job import Rank
from ..phrases import at, call_in_group, line_of, sentence, who

RECENT_CALLS = 6
MOST_RANKS = 64


def hint(ranks: Collection[Rank]) -> str | None:
    """A sentence on the few of these ranks that did something new, if there are such."""
    if len(ranks) > MOST_RANKS:
        return None
    strayed = {rank: found for rank in ranks if (found := _departure(rank))}
    if not strayed or 2 * len(strayed) > len(ranks):
        return None
    rank, usual = next(iter(strayed.items()))
    return sentence(
        f"look first at {who(strayed)}, whose earlier steps called {call_in_group(rank, usual)}"
        f"{at(line_of(rank, usual))} instead"
    )


def _departure(rank: Rank) -> Call | None:
    """The call that was usual where a recent one is new: it never followed its predecessor."""
    followers: dict[Hashable, list[Call]] = defaultdict(list)
    for index, (before, call) in enumerate(pairwise(rank.calls), start=1):
        usual = followers[_kind(before)]
        is_recent = index >= len(rank.calls) - RECENT_CALLS
        if is_recent and len(usual) > 1 and _kind(call) not in map(_kind, usual):
            return usual[-1]
        usual.append(call)
    return None


def _kind(call: Call) -> Hashable:
    return call.op, call.group, call.peer, call.site
