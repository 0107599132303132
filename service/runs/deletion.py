"""Deleting finished runs: one that is named, or all that a filter matches and nothing needs."""

from collections.abc import Collection
from typing import get_args

import sqlalchemy as sa

from stagewatch.protocol.requests import Deletion
from stagewatch.protocol.views import FINISHED_STATES, Deleted, MatchedRun, RunState

from .. import uploads
from ..errors import Conflict
from ..store import tables
from ..store.database import Database, Row, Tx, view_of
from ..store.tables import events, runs, workers
from . import checkpoints, lookup, own_checkpoints

DAY = 24 * 3600
LIVE = [state for state in get_args(RunState) if state not in FINISHED_STATES]


def delete(tx: Tx, run: Row) -> None:
    if run.state not in FINISHED_STATES:
        raise Conflict(f"run {run.id} is {run.state}; cancel it before you delete it")
    if needing := [r for r in checkpoints.dependants(tx, run.id) if r.state != "cancelled"]:
        raise Conflict(
            f"run {needing[0].id} starts from a checkpoint of run {run.id}; wait until it has "
            "saved one of its own, or cancel or delete it"
        )
    if run.run_dir and (worker := _pruner(tx, run)):
        checkpoints.order_pruning(tx, worker.id, run.run_dir)
    tx.execute(runs.delete().where(runs.c.id == run.id))
    if run.code:
        uploads.drop_unused(tx)


def delete_matching(db: Database, request: Deletion) -> Deleted:
    """Each in a transaction of its own, and the newest first, so a fork goes before its origin."""
    with db.read() as tx:
        matching = sa.select(runs).where(*_conditions(request, tx.now))
        ids = tx.column(matching.with_only_columns(runs.c.id).order_by(runs.c.number.desc()))
    result, gone = Deleted(), set[str]()
    for run_id in ids:
        with db.read() if request.dry_run else db.write() as tx:
            # It may have been resumed meanwhile.
            if not (run := tx.one(matching.where(runs.c.id == run_id))):
                continue
            shown = view_of(MatchedRun, run)
            if why := _why_kept(tx, run, gone):
                result.kept.append(shown.model_copy(update={"kept_because": why}))
                continue
            if run.run_dir and not ((worker := _pruner(tx, run)) and worker.only_run is None):
                result.folders_left.append(run.run_dir)
            if not request.dry_run:
                delete(tx, run)
            gone.add(run_id)
            result.deleted.append(shown)
    return result


def _conditions(request: Deletion, now: float) -> list[sa.ColumnElement[bool]]:
    return [
        *lookup.filters(request.search, request.states or sorted(FINISHED_STATES), request.owner),
        runs.c.finished_at <= now - (request.older_than_days or 0) * DAY,
        sa.true() if request.ids is None else runs.c.id.in_(request.ids),
    ]


def _why_kept(tx: Tx, run: Row, gone: Collection[str]) -> str | None:
    if forks := [fork.id for fork in checkpoints.dependants(tx, run.id) if fork.id not in gone]:
        return f"run {forks[0]} starts from one of its checkpoints"
    # The id is in a fork's `init`, and in every path into the run's folder.
    naming = sa.cast(runs.c.spec, sa.Text).contains(run.id)
    if user := tx.scalar(sa.select(runs.c.id).where(runs.c.state.in_(LIVE), naming).limit(1)):
        return f"run {user} has not finished, and its spec names this run"
    # The pins that a loss spike sets by itself have no such event.
    by_hand = sa.select(events.c.step).filter_by(run_id=run.id, kind="pin")
    pinned = sa.select(tables.checkpoints.c.step).filter_by(run_id=run.id, pinned=True)
    if step := tx.scalar(pinned.where(tables.checkpoints.c.step.in_(by_hand))):
        return f"its checkpoint of step {step} is pinned"
    return None


def _pruner(tx: Tx, run: Row) -> Row | None:
    """The run's own worker. Those that Slurm brought have left, so a lasting one stands in."""
    if own_checkpoints.lie_in_run_folder(tx, run):
        return None
    own = tx.one(workers.select().where(workers.c.id == run.home_worker))
    if own and own.only_run is None:
        return own
    lasting = workers.select().where(workers.c.only_run.is_(None))
    candidates = tx.all(lasting.order_by(workers.c.last_heartbeat.desc()))
    return next((w for w in candidates if run.run_dir.startswith(f"{w.checkpoint_root}/")), own)
