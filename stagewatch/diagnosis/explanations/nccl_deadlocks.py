"""Deadlocks that come of NCCL's communicators. Most of these jobs would run on gloo."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from ..communicators import communicator, is_batched, is_building, missing_builders
from ..cycles import Cycle
from ..evidence import Call
from ..findings import Finding
from ..graph import Block, WaitGraph
from ..job import Rank, is_p2p
from ..matching import Made
from ..phrases import at, call_in_group, call_name, compared, line_of, party, sentence, size, who
from .advice import RECURS

_ONE_FORM = (
    "On NCCL a batched call and a plain one use different communicators, so they never meet. Use "
    f"`batch_isend_irecv` at both ends, or at neither. {RECURS}"
)
_ONE_BATCH = (
    "NCCL runs the transfers between two ranks one after the other, also with `isend` and `irecv`, "
    "and a large send ends only once it is received. Put the send and the receive into one "
    f"`batch_isend_irecv`, or let one of the ranks receive first. {RECURS}"
)
_WARM_UP = (
    "The first `batch_isend_irecv` on a group needs all of its members. Call `dist.barrier(group)` "
    f"on each of them beforehand, or give `init_process_group` a `device_id`. {RECURS}"
)
_ALL_MEMBERS = (
    "NCCL builds a group's communicator at its first call, and waits there for every member. Make "
    f"that call on all of them, or on a group of just the ranks that make it. {RECURS}"
)
_ONE_ORDER = (
    "Use the groups in the same order on every rank, also with `async_op=True`: NCCL may not run "
    f"two communicators at once. If the order is the same, one side has skipped a call. {RECURS}"
)
MOST_COMPARED_CALLS = 16


def explain(graph: WaitGraph, links: Cycle) -> Finding | None:
    """`links` are waits that cannot end: a cycle, or a wait for a rank that has left."""
    held = [
        (rank, call, block)
        for rank, block in links
        for waiter, call in block.waiters
        if waiter is rank and call and call.group in rank.nccl_groups
    ]
    for rank, call, block in held:
        if block.kind == "absent" and (other := _in_other_form(graph, rank, call)):
            return _of_forms((rank, call), other)
    if len(held) == len(links) == 2 and (finding := _of_two(*held)):
        return finding
    building = (_of_building(graph, r, c, block) for r, c, block in held if is_building(r, c))
    return next(filter(None, building), None)


def explain_in_flight(graph: WaitGraph, blocks: Sequence[Block]) -> Finding | None:
    """For calls that all their ranks have made. Nothing here can be proven."""
    for block in blocks:
        ends = [(rank, call) for rank, call in block.waiters if call and _may_be_lazy(rank, call)]
        if {is_batched(rank, call) for rank, call in ends} == {True, False}:
            return _of_forms(*ends[:2])
    return _of_launch_orders(graph, blocks)


def _may_be_lazy(rank: Rank, call: Call) -> bool:
    """Flight Recorder's dumps do not say how a group was made."""
    return call.group in rank.nccl_groups and not rank.evidence.groups[call.group].one_communicator


def _in_other_form(graph: WaitGraph, rank: Rank, call: Call) -> Made | None:
    """The peer's call that would have met this one, had both been batched or both plain."""
    if call.peer is None or is_batched(rank, call) is None:
        return None
    peer, tag = graph.job[call.peer], -1 - call.tag
    facing = "recv" if call.op == "send" else "send"
    made = next(rank.history((call.group, call.op, call.peer, tag)), None)
    first_unmet = made.seq + 1 if made else 1
    met = next(peer.history((call.group, facing, rank.number, call.tag)), None)
    if met and met.seq >= call.seq:
        return None
    theirs = peer.history((call.group, facing, rank.number, tag))
    return next(((peer, its) for its in theirs if its.seq == first_unmet), None)


def _of_forms(*ends: Made) -> Finding:
    batched, plain = sorted(ends, key=lambda made: not is_batched(*made))
    forms = {"in `batch_isend_irecv`": batched, "as a plain call": plain}
    clauses = [
        f"{who([rank])} made its {call_name(call)} {form}{at(line_of(rank, call))}"
        for form, (rank, call) in forms.items()
    ]
    return Finding(
        "p2p_mismatch",
        sentence(", but ".join(clauses)),
        _ONE_FORM,
        {r: party(r, f"{call_name(c)} {form}", line_of(r, c)) for form, (r, c) in forms.items()},
        mismatch=[compared([rank], call, line_of(rank, call)) for rank, call in forms.values()],
    )


def _of_two(*held: tuple[Rank, Call, Block]) -> Finding | None:
    (one, call, block), (other, its, its_block) = held
    queued = block.kind == its_block.kind == "queued"
    if not is_p2p(call) and not is_p2p(its):
        if call.group == its.group or not (queued or all(is_building(r, c) for r, c, _ in held)):
            return None
        sides = [[(r, c) for r, c in b.waiters if c] for b in (block, its_block)]
        shared = {*one.members(call)} & {*other.members(its)}
        return _of_orders(*([(r, c) for r, c in side if r.number in shared] for side in sides))
    facing = (call.peer, its.peer) == (other.number, one.number) and call.op == its.op
    if not facing or call.group != its.group or not queued:
        return None
    verb, later = ("send", "receive") if call.op == "send" else ("receive", "send")
    ranks = sorted((one, other), key=lambda rank: rank.number)
    return Finding(
        "wait_cycle",
        sentence(
            f"{who(ranks)} wait for each other: both {verb} first, {size(call)}"
            f"{at(line_of(one, call))}, and each one's {later} is queued behind that"
        ),
        _ONE_BATCH,
        {r: party(r, f"waiting in {call_name(c)}", line_of(r, c)) for r, c, _ in held},
    )


def _of_orders(*sides: list[Made]) -> Finding:
    """Each side is the ranks that began with one of two calls."""
    few, many = sorted(sides, key=len)
    clauses = [
        f"{who([rank for rank, _ in side])} began with {call_in_group(*side[0])}"
        f"{at(line_of(*side[0]))}"
        for side in (few, many)
    ]
    blamed = few if len(few) < len(many) else few + many
    return Finding(
        "wait_cycle",
        f"Two groups are used in opposite orders: {', while '.join(clauses)}.",
        _ONE_ORDER,
        {r: party(r, f"waiting in {call_in_group(r, c)}", line_of(r, c)) for r, c in blamed},
    )


def _of_launch_orders(graph: WaitGraph, blocks: Sequence[Block]) -> Finding | None:
    """Launches on two streams often pass each other, so their order is only the likely cause."""
    calls = {id(call): block for block in blocks for _, call in block.waiters}
    orders: dict[tuple[Block, Block], list[Made]] = defaultdict(list)
    for rank, blocking in graph.blocking.items():
        own = [c for c in blocking.calls if id(c) in calls and not is_p2p(c)]
        for first, then in combinations(own[:MOST_COMPARED_CALLS], 2):
            if len({communicator(rank, first), communicator(rank, then)} - {None}) == 2:
                orders[calls[id(first)], calls[id(then)]].append((rank, first))
    for (one, other), side in orders.items():
        if opposite := orders.get((other, one)):
            started = all(call.reached for _, call in side + opposite)
            return replace(_of_orders(side, opposite), confidence="likely" if started else "unsure")
    return None


def _of_building(graph: WaitGraph, rank: Rank, call: Call, block: Block) -> Finding | None:
    if not (missing := missing_builders(graph.job, rank, call)):
        return None
    name = "batch_isend_irecv" if is_p2p(call) else call.op
    builders = {r: party(r, f"waiting in {name}", line_of(r, c)) for r, c in block.waiters}
    absent = {r: party(r, "has not used the group", line_of(r)) for r in missing}
    other, company = missing[0], len(missing)
    instead = "has finished" if other.has_finished else "has not made it"
    if other in graph.blocks_of and graph.blocking[other].calls:
        its = graph.blocking[other].calls[0]
        instead = f"is in {call_in_group(other, its)}{at(line_of(other, its))}"
        company = max(company, len(graph.blocks_of[other][0].waiters))
    culprits = builders | absent
    if len(missing) < len(builders):
        culprits = absent
    elif len(builders) < company or is_p2p(call):
        culprits = builders
    return Finding(
        "collective_mismatch",
        sentence(
            f"{who(builders)} made the first call on a group, {name}{at(line_of(rank, call))}. "
            f"NCCL cannot build its communicator without {who(missing)}, and {who([other])} "
            f"{instead}"
        ),
        _WARM_UP if is_p2p(call) else _ALL_MEMBERS,
        culprits,
    )
