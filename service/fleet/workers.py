"""Registering, showing, draining and removing workers."""

from collections import defaultdict

import sqlalchemy as sa

from stagewatch.protocol.views import Token, Worker
from stagewatch.protocol.worker import Registration
from stagewatch.report.wording import duration

from .. import tokens
from ..errors import Conflict, Forbidden, NotFound
from ..settings import ServiceSettings
from ..store import tables
from ..store.database import Row, Tx, new_id, view_of
from ..store.tables import placements, quarantines, workers
from .capacity import CLAIMED_SLOTS, withheld_slots

_BY_ID = workers.select().where(workers.c.id == sa.bindparam("id"))
_BY_NAME = workers.select().where(workers.c.name == sa.bindparam("name"))
HELD = (
    sa.select(placements.c.worker_id, *tables.attempts.c["id", "run_id"])
    .join(tables.attempts)
    .where(tables.attempts.c.ended_at.is_(None), ~placements.c.released)
)
DELIVERY_SECONDS = 10
FORGET_DEDICATED_AFTER = 24 * 3600
# A cluster scheduler brings new workers for every job, which would pile up.
_FORGET_DEPARTED = workers.delete().where(
    workers.c.only_run.is_not(None),
    workers.c.last_heartbeat < sa.bindparam("before"),
    workers.c.id.not_in(HELD.with_only_columns(placements.c.worker_id)),
)


def register(tx: Tx, registration: Registration, caller: Token, run: Row | None) -> str:
    """Returns the worker's id. `run` is the one that `only_run` names."""
    values = registration.model_dump()
    if run is not None:
        values["only_run"] = run.id
        if caller.role == "user":
            tokens.require_owner(caller, run.owner, f"run {run.id}")
        tx.execute(_FORGET_DEPARTED, {"before": tx.now - FORGET_DEDICATED_AFTER})
    elif caller.role == "user":
        raise Forbidden("a user's token can only start workers that are dedicated to their own run")
    values |= {"token_id": caller.id, "leaving": False, "last_heartbeat": tx.now}
    known = tx.one(_BY_NAME, name=registration.name)
    if known is None:
        return str(tx.insert(workers, id=new_id(), **values))
    if not _may_act_as(caller, known) and tokens.by_id(tx, known.token_id):
        raise Forbidden(
            f"the worker name {known.name!r} belongs to another token; choose another name, or "
            "have an admin revoke that token or remove the worker"
        )
    tx.update(workers, known.id, **values)
    await_records(tx, known.id)
    if known.incarnation != registration.incarnation:
        if known.only_run:  # Its job was requeued, and would be again for as long as it drains.
            set_draining(tx, known, False)
        held = placements.update().where(placements.c.worker_id == known.id, ~placements.c.released)
        tx.execute(held.where(placements.c.pulse_at.is_not(None)), {"interrupted": True})
    return str(known.id)


def await_records(tx: Tx, worker_id: str) -> None:
    """A worker that returns may have finished a run that was given up: start that later."""
    given_up = placements.c.lost & ~placements.c.released & (placements.c.worker_id == worker_id)
    theirs = sa.select(tables.attempts.c.run_id).join(placements).where(given_up)
    queued = tables.runs.update().where(tables.runs.c.id.in_(theirs))
    tx.execute(queued, {"not_before": tx.now + DELIVERY_SECONDS})


def own(tx: Tx, worker_id: str, caller: Token) -> Row:
    """The worker that a caller speaks for."""
    worker = tx.one(_BY_ID, id=worker_id)
    if worker is None:
        raise NotFound(f"no worker has the id {worker_id!r}; register again")
    if not _may_act_as(caller, worker):
        raise Forbidden(f"the worker {worker.name} was registered with another token")
    return worker


def may_fetch_code(tx: Tx, caller: Token, sha256: str) -> bool:
    """Code may hold secrets, so it goes only to those who run it."""
    runs = sa.select(tables.runs.c.id).where(tables.runs.c.code == sha256)
    if caller.role == "user":
        return tx.one(runs.where(tables.runs.c.owner == caller.name)) is not None
    mine = sa.select(workers.c.id).where(workers.c.token_id == caller.id)
    held = HELD.where(placements.c.worker_id.in_(mine), tables.attempts.c.run_id.in_(runs))
    return caller.role == "admin" or tx.one(held) is not None


def find(tx: Tx, reference: str) -> Row:
    query = workers.select().where((workers.c.id == reference) | (workers.c.name == reference))
    if worker := tx.one(query):
        return worker
    raise NotFound(f"no worker has the id or name {reference!r}")


def listed(tx: Tx, settings: ServiceSettings, only: str | None = None) -> list[Worker]:
    runs = defaultdict(list)
    for held in tx.all(HELD):
        runs[held.worker_id].append(held.run_id)
    query = (
        sa.select(workers, CLAIMED_SLOTS.label("claimed"), quarantines.c.reason.label("quarantine"))
        .outerjoin(quarantines, quarantines.c.host == workers.c.host)
        .where(sa.true() if only is None else workers.c.id == only)
        .order_by(workers.c.name)
    )
    return [
        view_of(
            Worker,
            row,
            **_state(row, tx.now, settings),
            free_slots=max(0, row.slots - row.claimed - len(withheld_slots(row.withheld))),
            runs=runs[row.id],
        )
        for row in tx.all(query)
    ]


def show(tx: Tx, settings: ServiceSettings, worker_id: str) -> Worker:
    return listed(tx, settings, worker_id)[0]


def set_draining(tx: Tx, worker: Row, draining: bool) -> None:
    tx.update(workers, worker.id, draining=draining)


def remove(tx: Tx, settings: ServiceSettings, worker: Row) -> None:
    shown = show(tx, settings, worker.id)
    if shown.state != "offline" or shown.runs:
        raise Conflict(f"the worker {worker.name} is online or has runs; drain and stop it first")
    tx.execute(workers.delete().where(workers.c.id == worker.id))


def _may_act_as(caller: Token, worker: Row) -> bool:
    return caller.role == "admin" or caller.id == worker.token_id


def _state(worker: Row, now: float, settings: ServiceSettings) -> dict[str, str]:
    silence = now - worker.last_heartbeat
    if worker.leaving and not worker.claimed:
        return {"state": "offline", "reason": "it was stopped"}
    if silence > settings.silent_after:
        return {"state": "offline", "reason": f"no heartbeat for {duration(silence)}"}
    if worker.leaving:
        return {"state": "draining", "reason": "it is saving its runs, and will then leave"}
    if worker.quarantine:
        return {"state": "quarantined", "reason": worker.quarantine}
    state = "draining" if worker.draining else "ready"
    return {"state": state, "reason": worker.withheld and worker.withheld["reason"]}
