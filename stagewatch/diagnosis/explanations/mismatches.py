"""Calls that belong together and disagree."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from stagewatch.report.wording import counted

from .. import frames as stack
from ..divergence import first_divergence
from ..evidence import Call, Frame
from ..findings import Finding
from ..job import Job, Rank, is_p2p
from ..matching import Made, Mismatch, Split, cannot_complete, earlier_mismatches, signature
from ..phrases import (
    at,
    at_line,
    call_in_group,
    compared,
    elements,
    line_of,
    listing,
    party,
    route,
    sentence,
    size,
    who,
)
from . import habits, mismatch_fixes
from .advice import ADVICE, RECURS

_SIZES = (
    "The tensors of a collective must have the same size and type on every rank, and the same "
    f"root. Find where their shape comes from, and pad them or agree on it first. {RECURS}"
)
_SPLITS = (
    "What a rank sends to another in an all-to-all must be just what that one expects from it. "
    "Exchange the counts first, with an `all_to_all_single` of one number for each rank, and take "
    "the output's splits from its result. With no splits given, the tensors must have the same "
    f"size on every rank. {RECURS}"
)


def explain(mismatch: Mismatch) -> Finding:
    if mismatch.splits:
        return _of_splits(mismatch.splits)
    return _of_p2p(mismatch) if is_p2p(mismatch.first) else _of_collective(mismatch)


def first_in_history(job: Job, stuck: Iterable[Made]) -> Mismatch | None:
    """The mismatch that shifted a channel on which one of these calls is stuck.

    Calls that disagree often complete all the same. Each later call then meets the wrong partner,
    and the job stops only when one end runs out.
    """
    seen: set[object] = set()
    for rank, call in stuck:
        key = (call.group, call.op, call.peer, call.tag, rank) if is_p2p(call) else call.group
        if (key, rank.members(call)) in seen:
            continue
        seen.add((key, rank.members(call)))
        mismatches, compared_calls = earlier_mismatches(job, rank, call)
        # A channel that always differs in a way that completes does so on purpose.
        habitual = len(mismatches) == compared_calls > 1
        for mismatch in mismatches:
            if not habitual or cannot_complete(mismatch):
                return mismatch
    return None


def of_divergence(job: Job, rank: Rank, call: Call, other: Rank, end: Finding) -> Finding | None:
    """The call that put two ranks out of step, if it came before the one at which they stopped."""
    if (found := first_divergence(job, rank, call, other)) is None:
        return None
    odd, usual = found.odd, found.usual
    before = counted(call.seq - odd[0][1].seq, "call")
    blamed = odd if found.certain else odd + usual
    return Finding(
        "collective_mismatch",
        f"The ranks fell out of step {before} before the job stopped: "
        f"{_clause(odd, False, False, at_line)}, and met {_clause(usual, False, False, at, 'in')}. "
        "Each call since has met the wrong partner.",
        _advice(odd, usual, ADVICE["collective_mismatch"]),
        {r: party(r, f"called {c.op}, and fell out of step", line_of(r, c)) for r, c in blamed},
        mismatch=[compared(_ranks(side), side[0][1], line_of(*side[0])) for side in (odd, usual)],
        notes=[f"Where it stopped: {end.summary}", *_routes(odd, usual)],
    )


def _advice(odd: list[Made], usual: list[Made], otherwise: str) -> str:
    fix = mismatch_fixes.known_fix(odd, usual)
    return f"{fix} {RECURS}" if fix else otherwise


def _routes(*sides: list[Made]) -> Iterator[str]:
    """How each of two sides came to its call, where a framework lies on the way."""
    paths = stack.after_parting(*(side[0][0].path_to(side[0][1]) for side in sides))
    for side, path in zip(sides, paths, strict=True):
        if not all(map(stack.is_user, path)):
            yield sentence(f"{who(_ranks(side))} came to {side[0][1].op} through {route(path)}")


def _of_p2p(mismatch: Mismatch) -> Finding:
    ends = sorted((side[0] for side in mismatch.sides), key=lambda made: made[1].op != "send")
    (sender, send), (receiver, recv) = ends
    summary = sentence(
        f"{who([sender])} sent {size(send)}{at(line_of(sender, send))}, but the receive that it "
        f"met on {who([receiver])} expects {size(recv)}{at(line_of(receiver, recv))}"
    )
    if recv.state == "done":
        summary += " That receive returned with the wrong data, and the two ends are out of step."
    return Finding(
        "p2p_mismatch",
        summary,
        ADVICE["p2p_mismatch"],
        {
            sender: party(sender, f"sent {size(send)}", line_of(sender, send)),
            receiver: party(receiver, f"expects {size(recv)}", line_of(receiver, recv)),
        },
        mismatch=[compared([rank], call, line_of(rank, call)) for rank, call in ends],
    )


def _of_splits(splits: Sequence[Split]) -> Finding:
    """Both ends are blamed, unless one of them is in every pair that disagrees, and has several."""
    (sender, send), sent, (receiver, recv), expected = first = splits[0]
    given, wanted = elements(sent, send.dtype), elements(expected, recv.dtype)
    here, there = line_of(sender, send), line_of(receiver, recv)
    to = "itself" if first.is_own else who([receiver])
    summary = sentence(
        f"The splits of {send.op} disagree: {who([sender])} sends {given} to {to}{at_line(here)}, "
        f"but {who([receiver])} expects {wanted} from it{'' if here == there else at(there)}"
    )
    culprits = {
        sender: party(sender, f"sends {given} to {to}", here),
        receiver: party(receiver, f"expects {wanted} from {who([sender])}", there),
    }
    pairs = {frozenset((split.sender[0], split.receiver[0])) for split in splits}
    if len(pairs) > 1 and (odd := frozenset.intersection(*pairs)):
        culprits = {rank: culprits[rank] for rank in odd}
        summary += " " + sentence(f"{who(odd)} is in all {len(pairs):,} pairs that disagree")
    elif len(pairs) > 1:
        summary += f" In all, {len(pairs):,} pairs of ranks disagree."
    if first.may_complete and recv.state == "done":
        summary += " That call returned with part of its output unwritten."
    table = [
        compared([rank], call, line).model_copy(update={"peer": peer.number, "numel": numel})
        for rank, call, line, peer, numel in (
            (sender, send, here, receiver, sent),
            (receiver, recv, there, sender, expected),
        )
    ]
    return Finding("collective_mismatch", summary, _SPLITS, culprits, mismatch=table)


def _of_collective(mismatch: Mismatch) -> Finding:
    largest, *others = mismatch.sides
    tied = len(largest) == len(others[0])
    same_op = len({signature(side[0][1]).op for side in mismatch.sides}) == 1
    in_detail = same_op and len({side[0][1].group for side in mismatch.sides}) == 1
    clauses = [_clause(side, same_op, in_detail, at_line) for side in others[:2]]
    clauses.append(_clause(largest, same_op, in_detail, at))
    summary = sentence(f"{listing(clauses[:-1])}, while {clauses[-1]}")
    if tied:
        summary += " " + (habits.hint(mismatch.ranks) or "Neither side is in the majority.")
    blamed = [made for side in (mismatch.sides if tied else others) for made in side]
    on_one_line = in_detail and len({at(line_of(*side[0])) for side in mismatch.sides}) == 1
    return Finding(
        "collective_mismatch",
        summary,
        _advice(others[0], largest, _SIZES if on_one_line else ADVICE["collective_mismatch"]),
        {r: party(r, f"called {_described(c, in_detail)}", line_of(r, c)) for r, c in blamed},
        mismatch=[
            compared(_ranks(side), side[0][1], line_of(*side[0])) for side in (*others, largest)
        ],
        notes=list(_routes(others[0], largest)),
    )


def _clause(
    side: list[Made],
    same_op: bool,
    in_detail: bool,
    place: Callable[[Frame | None], str],
    verb: str = "called",
) -> str:
    rank, call = side[0]
    what = call_in_group(rank, call) if same_op and not in_detail else _described(call, in_detail)
    thread = " on another thread" if rank.on_own_thread(call) else ""
    return f"{who(_ranks(side))} {verb} {what}{thread}{place(line_of(rank, call))}"


def _described(call: Call, in_detail: bool) -> str:
    if not in_detail:
        return call.op
    sign = signature(call)
    of_size = "" if sign.numel is None else f" of {size(call)}"
    return call.op + of_size + ("" if sign.root is None else f" with root {sign.root}")


def _ranks(side: list[Made]) -> list[Rank]:
    return [rank for rank, _ in side]
