"""A worker's heartbeat, and the orders that answer it.

This is the busiest path of a large fleet, so its statements are built once.
"""

import sqlalchemy as sa

from stagewatch.config.spec import RunSpec
from stagewatch.protocol.views import RESTING_STATES
from stagewatch.protocol.worker import Assignment, AttemptPulse, Ended, Heartbeat, Lease, Orders
from stagewatch.slowness.inquiry import pace_of

from ..errors import Conflict
from ..fleet.liveness import begin_grace
from ..fleet.workers import await_records
from ..settings import ServiceSettings
from ..store import tables
from ..store.database import Row, Tx
from ..store.tables import placements, prunes, runs
from . import adoption, attempts, reserves, supervision
from .recovery import Stop

HEARTBEATS_PER_SECOND = 100
"""What a large fleet is asked to send in all."""
LONGEST_INTERVAL = 5
SHORTEST_INTERVAL = 0.5
"""While something waits on the worker: a start, a stop or a stall."""
RESTART_INTERVAL = 0.05
MAX_PRUNES = 100

_WORKER = sa.bindparam("worker", type_=sa.Text)
_ATTEMPT = tables.attempts.c
_HELD = (
    sa.select(
        *placements.c["id", "attempt_id", "node_rank", "slots", "lost", "host"],
        *placements.c["pulse_at", "stalled_seconds", "owed_capture"],
        *_ATTEMPT["run_id", "ended_at", "want", "stop_deadline", "master_port", "stall_id"],
        _ATTEMPT.profile_order,
        runs.c.state,
    )
    .select_from(placements.join(tables.attempts).join(runs))
    .where(placements.c.worker_id == _WORKER, placements.c.released == sa.false())
)
_HEARD = tables.workers.update().where(tables.workers.c.id == _WORKER)
_PULSED = placements.update().where(placements.c.id == sa.bindparam("placement"))
_PRUNES = sa.select(prunes.c.path).where(prunes.c.worker_id == _WORKER).limit(MAX_PRUNES)
_ONLINE = sa.select(sa.func.count()).where(tables.workers.c.last_heartbeat > sa.bindparam("since"))


def beat(tx: Tx, settings: ServiceSettings, worker: Row, heartbeat: Heartbeat) -> Orders:
    if heartbeat.incarnation != worker.incarnation:
        raise Conflict(
            f"another agent has registered as {worker.name}; give each worker a name of its own"
        )
    online = tx.scalar(_ONLINE, since=tx.now - settings.silent_after)
    if not online and tx.now - worker.last_heartbeat > settings.worker_timeout:
        begin_grace(tx, settings)  # The service itself may have been cut off.
    _note_worker(tx, settings, worker, heartbeat)
    withheld = set(heartbeat.withheld.slots if heartbeat.withheld else ())
    pulses = {pulse.attempt_id: pulse for pulse in heartbeat.attempts}
    held = tx.all(_HELD, worker=worker.id)
    for node in held:
        if pulse := pulses.get(node.attempt_id):
            _take_pulse(tx, worker, node, pulse)
        elif _awaits_lease(node) and withheld.intersection(node.slots):
            why = Stop(cause="requeue", reason=f"the worker {worker.name} withholds its slots")
            attempts.stop(tx, settings, node.attempt_id, "kill", why)
    if heartbeat.leaving:
        why = Stop(cause="requeue", reason=f"the worker {worker.name} is leaving")
        attempts.requeue_on(tx, settings, worker.id, why)
    if heartbeat.leaving or withheld:
        held = tx.all(_HELD, worker=worker.id)
    absent = [node for node in held if node.attempt_id not in pulses and not _awaits_lease(node)]
    for node in absent:  # An attempt that the worker does not name has no processes there.
        attempts.node_ended(tx, settings, node.id, Ended(exit_code=None, killed=True))
    if absent or any(node.state != "running" for node in held if node.attempt_id in pulses):
        held = tx.all(_HELD, worker=worker.id)

    live = [node for node in held if node.ended_at is None and not node.lost]
    prune = tx.column(_PRUNES, worker=worker.id)
    coming = {node.run_id for node in live if node.attempt_id not in pulses}
    kept = reserves.review(tx, heartbeat.reserves, coming)
    return Orders(
        assignments=[_assignment(tx, node, pulses.get(node.attempt_id)) for node in live],
        prune=prune,
        drop_reserves=kept.needless,
        interval=_interval(settings, online, live, hurry=kept.restart_is_near),
        dismissed=worker.only_run is not None and not prune and _is_over(tx, worker.only_run),
    )


def _note_worker(tx: Tx, settings: ServiceSettings, worker: Row, heartbeat: Heartbeat) -> None:
    if tx.now - worker.last_heartbeat > settings.silent_after:
        await_records(tx, worker.id)
    tx.execute(
        _HEARD, {"worker": worker.id, "last_heartbeat": tx.now, "leaving": heartbeat.leaving}
    )
    withheld = heartbeat.withheld and heartbeat.withheld.model_dump()
    if withheld != worker.withheld:
        tx.update(tables.workers, worker.id, withheld=withheld)
    if heartbeat.pruned:
        done = prunes.c.path.in_(heartbeat.pruned[:MAX_PRUNES])
        tx.execute(prunes.delete().where(prunes.c.worker_id == worker.id, done))


def _take_pulse(tx: Tx, worker: Row, node: Row, pulse: AttemptPulse) -> None:
    values: dict[str, object] = {"pulse_at": tx.now, "stalled_seconds": pulse.stalled_seconds}
    if pulse.ranks:
        values["pace"] = pace_of(pulse.ranks)
        values["ranks"] = pulse.model_dump(exclude_defaults=True)["ranks"]
    tx.execute(_PULSED, {"placement": node.id, **values})
    if node.ended_at is not None or node.lost:
        return
    if pulse.found and node.node_rank == 0 and node.master_port is None:
        adoption.take_found(tx, node.attempt_id, worker.id, pulse.found)
    if node.node_rank == 0 and node.master_port is None and pulse.master_port is not None:
        tx.update(tables.attempts, node.attempt_id, master_port=pulse.master_port)
        if (tx.get(runs, node.run_id).spec["script"] or {}).get("checkpoints"):
            chosen = [pulse.own_checkpoint] if pulse.own_checkpoint else []
            tx.update(tables.attempts, node.attempt_id, resume_from=chosen)
    if node.state == "starting" and any(rank.state != "starting" for rank in pulse.ranks):
        attempts.note_running(tx, node.run_id)
    if node.stall_id and node.want != "kill" and _shows_progress(node, pulse):
        supervision.note_progress(tx, node.attempt_id)


def _shows_progress(node: Row, pulse: AttemptPulse) -> bool:
    """A stall that has become shorter is a new one."""
    if pulse.stalled_seconds is None:
        return any(rank.state != "exited" for rank in pulse.ranks)
    return node.stalled_seconds is not None and pulse.stalled_seconds < node.stalled_seconds


def _awaits_lease(node: Row) -> bool:
    return node.pulse_at is None and node.want == "run" and node.ended_at is None


def _assignment(tx: Tx, node: Row, pulse: AttemptPulse | None) -> Assignment:
    waits = pulse is None or pulse.found is not None
    stop = (node.want == "kill" and tx.get(tables.attempts, node.attempt_id).stop) or {}
    can_start = waits and (node.node_rank == 0 or node.master_port is not None)
    return Assignment(
        attempt_id=node.attempt_id,
        want=node.want,
        stop_request=attempts.stop_request(node.stop_deadline),
        lease=_lease(tx, node) if can_start else None,
        capture=node.owed_capture if pulse else None,
        profile=node.profile_order,
        blamed=node.host in stop.get("blamed_hosts", ()),
    )


def _lease(tx: Tx, node: Row) -> Lease:
    attempt, run = tx.get(tables.attempts, node.attempt_id), tx.get(runs, node.run_id)
    has_curve = node.node_rank == 0 and run.spec["trainer"] and attempt.number > 1
    return Lease(
        run_id=run.id,
        attempt=attempt.number,
        spec=RunSpec.model_validate(run.spec),
        slots=node.slots,
        node_rank=node.node_rank,
        nodes=run.ranks // len(node.slots),
        master_address=attempt.master_address,
        master_port=attempt.master_port,
        run_dir=run.run_dir,
        resume_from=attempt.resume_from,
        weights_only=attempt.weights_only,
        logged_step=adoption.logged_step(tx, run) if has_curve else None,
    )


def _interval(settings: ServiceSettings, online: int, live: list[Row], *, hurry: bool) -> float:
    shared = min(online / HEARTBEATS_PER_SECOND, LONGEST_INTERVAL, settings.silent_after / 2)
    if hurry or any(node.state != "running" or node.stalled_seconds is not None for node in live):
        shortest = RESTART_INTERVAL if hurry else SHORTEST_INTERVAL
        # When a whole large fleet stalls at once, the service must still keep up.
        return max(min(shortest, settings.heartbeat_interval), shared / 2)
    return max(settings.heartbeat_interval, shared)


def _is_over(tx: Tx, run_id: str) -> bool:
    state = tx.scalar(sa.select(runs.c.state).where(runs.c.id == run_id))
    return state is None or state in RESTING_STATES
