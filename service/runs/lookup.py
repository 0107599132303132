"""Finding runs, and showing them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import sqlalchemy as sa

from stagewatch.loss_names import loss_name
from stagewatch.protocol.ranks import RankPulse
from stagewatch.protocol.views import Attempt, Goodput, Page, Rank, Run, RunState, Stall

from ..errors import Conflict, NotFound
from ..masking import masked
from ..store.database import Row, Tx, moment, view_of
from ..store.tables import attempts, placements, runs
from . import goodput, labels

Order = Literal["newest", "trouble"]
RECENT_FAILURE_SECONDS = 24 * 3600
MOST_SEARCH_WORDS = 50
_GROUP_SIZE = 2**40
"""More than there will ever be runs, so that one number can sort by group and then by age."""


def find(tx: Tx, reference: str) -> Row:
    """By id, else the newest of that name, else by a unique prefix of its id."""
    for column in (runs.c.id, runs.c.name):
        query = runs.select().where(column == reference).order_by(runs.c.number.desc())
        if run := tx.one(query.limit(1)):
            return run
    ids = tx.column(
        sa.select(runs.c.id).where(runs.c.id.startswith(reference, autoescape=True)).limit(2)
    )
    if not ids or not reference:
        raise NotFound(f"no run has the id, id prefix or name {reference!r}")
    if len(ids) > 1:
        raise Conflict(f"both {ids[0]} and {ids[1]} begin with {reference!r}; give more of the id")
    return tx.get(runs, ids[0])


def refuse_namesake(tx: Tx, run: Row, person: str) -> None:
    """Someone who names a teammate's run may well mean an older one of their own."""
    own = sa.select(runs.c.id).filter_by(name=run.name, owner=person)
    if own_id := tx.scalar(own.order_by(runs.c.number.desc()).limit(1)):
        raise Conflict(
            f"both your run {own_id} and {run.owner}'s run {run.id} are named {run.name!r}; "
            "give the id"
        )


def require_scheduled(run: Row, done: str) -> None:
    if run.command is not None:
        raise Conflict(
            f"run {run.id} is external: `stagewatch watch` runs it, so it cannot be {done} here"
        )


def listed(
    tx: Tx, wanted: Iterable[sa.ColumnElement[bool]], order: Order, cursor: int | None, limit: int
) -> Page[Run]:
    position = (
        runs.c.number + _urgency(tx.now) * _GROUP_SIZE if order == "trouble" else runs.c.number
    )
    query = sa.select(runs.c.number, position).order_by(position.desc()).limit(limit + 1)
    query = query.where(*wanted)
    if cursor is not None:
        query = query.where(position < cursor)
    found = tx.all(query)
    numbers = [number for number, _ in found[:limit]]
    rows = {row.number: row for row in tx.all(runs.select().where(runs.c.number.in_(numbers)))}
    return Page(
        items=[view(rows[number], tx.now) for number in numbers],
        next=str(found[limit - 1][1]) if len(found) > limit else None,
    )


def with_words(search: str) -> Iterator[sa.ColumnElement[bool]]:
    """Each word is in the run's name, owner or id, or in one of its tags."""
    for word in search.split()[:MOST_SEARCH_WORDS]:
        yield sa.or_(*filters(word), labels.containing(word))


def filters(
    search: str, states: Sequence[RunState] = (), owner: str | None = None, team: str | None = None
) -> Iterator[sa.ColumnElement[bool]]:
    if search:
        columns = (runs.c.name, runs.c.owner, runs.c.id)
        yield sa.or_(*(c.icontains(search, autoescape=True) for c in columns))
    if states:
        yield runs.c.state.in_(states)
    if owner is not None:
        yield runs.c.owner == owner
    if team is not None:
        yield runs.c.team == team


def counts(tx: Tx) -> dict[RunState, int]:
    query = sa.select(runs.c.state, sa.func.count()).group_by(runs.c.state)
    return {row[0]: row[1] for row in tx.all(query)}


def show(tx: Tx, run_id: str) -> Run:
    return view(tx.get(runs, run_id), tx.now)


def view(run: Row, now: float) -> Run:
    paced = run.state == "running" and run.total_steps and run.step_seconds
    spec = masked(run.spec)
    return view_of(
        Run,
        run,
        tags=spec.get("tags", []),
        notes=spec.get("notes"),
        reason="\n".join(filter(None, (run.waiting, run.reason))) or None,
        attempt=max(run.attempts, 1),
        seconds_left=max(run.total_steps - run.step, 0) * run.step_seconds if paced else None,
        stall=_stall(run),
        loss_name=loss_name(run.latest),
        goodput=Goodput(**goodput.totals(run, now)),
        external=run.command is not None,
        spec=spec,
    )


def _stall(run: Row) -> Stall | None:
    if run.state != "stalled" or run.stalled_since is None:
        return None
    ends_at = run.stall_ends_at and moment(run.stall_ends_at)
    return Stall(since=moment(run.stalled_since), ends_at=ends_at)


def attempts_of(tx: Tx, run_id: str) -> list[Attempt]:
    own = attempts.c.run_id == run_id
    workers: dict[str, list[str]] = {}
    names = sa.select(attempts.c.id, placements.c.worker_name).join(placements).where(own)
    for attempt_id, name in tx.all(names.order_by(placements.c.id)):
        workers.setdefault(attempt_id, []).append(name)
    rows = tx.all(attempts.select().where(own).order_by(attempts.c.number))
    return [view_of(Attempt, row, workers=workers.get(row.id, [])) for row in rows]


def ranks_of(tx: Tx, run: Row) -> list[Rank]:
    """Those of the newest attempt."""
    query = (
        placements.select()
        .join(attempts)
        .where(attempts.c.run_id == run.id, attempts.c.number == run.attempts)
        .order_by(placements.c.node_rank)
    )
    found = [_rank(node, pulse) for node in tx.all(query) for pulse in last_pulses(node)]
    return sorted(found, key=lambda rank: rank.rank)


def last_pulses(node: Row) -> list[RankPulse]:
    """One for each of a placement's ranks, heard of or not. Without slots, those heard of."""
    heard = {pulse["rank"]: pulse for pulse in node.ranks}
    first = node.node_rank * len(node.slots)
    ranks = range(first, first + len(node.slots)) or sorted(heard)
    return [RankPulse.model_validate(heard.get(rank, {"rank": rank})) for rank in ranks]


def _rank(node: Row, pulse: RankPulse) -> Rank:
    idle = pulse.seconds_since_progress
    moved_at = node.pulse_at - idle if idle is not None and 0 <= idle < 1e9 else None
    return Rank(
        **pulse.model_dump(include={"rank", "pid", "stage", "step", "phase", "waiting_share"}),
        worker=node.worker_name,
        host=node.host,
        state="exited" if node.released else pulse.state,
        last_heartbeat=node.pulse_at and moment(node.pulse_at),
        last_progress=None if moved_at is None else moment(moved_at),
    )


def _urgency(now: float) -> sa.ColumnElement[int]:
    state = runs.c.state
    active = state.in_(("starting", "running", "stopping"))
    recent = runs.c.finished_at > now - RECENT_FAILURE_SECONDS
    latest = sa.type_coerce(runs.c.latest, sa.Text)
    diverged = sa.or_(*(latest.icontains(f'loss":{v}') for v in ("NaN", "Infinity", "-Infinity")))
    urgency = sa.case(
        (active & diverged, 6),  # It holds its slots until someone acts.
        (state == "stalled", 5),
        (recent & ((state == "failed") | ((state == "succeeded") & diverged)), 4),
        (active, 3),
        (state == "queued", 2),
        (state == "paused", 1),
        else_=0,
    )
    return sa.cast(urgency, sa.BigInteger)
