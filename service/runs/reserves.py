"""Which runs may come back to a worker that keeps their snapshots and next processes."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from stagewatch.protocol.views import RESTING_STATES

from ..store.database import Tx
from ..store.tables import attempts, placements, runs

RESTART_SECONDS = 5
"""For this long after an attempt's end, its workers call often to hear of the next."""

_IS_LAST = (attempts.c.run_id == runs.c.id) & (attempts.c.number == runs.c.attempts)
_LAST_ATTEMPTS = (
    sa.select(runs.c.id, attempts.c.number, attempts.c.ended_at)
    .join(attempts, _IS_LAST)
    .where(runs.c.id.in_(sa.bindparam("runs", expanding=True)))
    .where(runs.c.state.not_in(RESTING_STATES))
)
_LAST_WORKERS = (
    sa.select(runs.c.id, placements.c.worker_id)
    .join(attempts, _IS_LAST)
    .join(placements, placements.c.attempt_id == attempts.c.id)
    .where(runs.c.state == "queued", attempts.c.result.in_(["crash", "hang"]))
    .order_by(placements.c.node_rank)
)


class Review(NamedTuple):
    needless: list[str]
    restart_is_near: bool


def last_workers(tx: Tx) -> Mapping[str, list[str]]:
    """By queued run: where it has just failed, node 0 first. Empty for other runs."""
    found = defaultdict(list)
    for run_id, worker_id in tx.all(_LAST_WORKERS):
        found[run_id].append(worker_id)
    return found


def review(tx: Tx, reserves: Mapping[str, int], coming: Container[str]) -> Review:
    """`coming` are the runs whose next attempt this worker is about to take on."""
    last = tx.all(_LAST_ATTEMPTS, runs=list(reserves)) if reserves else ()
    wanted = {run.id: run for run in last if run.number == reserves[run.id] or run.id in coming}
    near = any(tx.now - (run.ended_at or tx.now) < RESTART_SECONDS for run in wanted.values())
    return Review([run for run in reserves if run not in wanted], near)
