"""Starting, stopping and concluding attempts."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

import sqlalchemy as sa

from stagewatch.config.spec import RunSpec
from stagewatch.diagnosis import policy
from stagewatch.protocol.job import Outcome
from stagewatch.protocol.views import RunState
from stagewatch.protocol.worker import Ended
from stagewatch.restarts import Signature

from .. import events, reports
from ..fleet import quarantine
from ..fleet.workers import HELD
from ..settings import ServiceSettings
from ..store.database import Row, Tx, new_id
from ..store.tables import attempts, captures, placements, runs, slot_claims, workers
from . import checkpoints, recovery
from .recovery import NodeEnd, Stop
from .state import FAILURES, change_state

_PRECEDENCE = {"cancel": 3, "pause": 2, "requeue": 1, "preempted": 1}
"""What a person asked for outranks a failure that comes while the attempt stops."""
_STATE = sa.select(runs.c.state).where(runs.c.id == sa.bindparam("run"))


def live(tx: Tx, run_id: str) -> Row | None:
    return tx.one(attempts.select().filter_by(run_id=run_id, ended_at=None))


def nodes(tx: Tx, attempt_id: str) -> Sequence[Row]:
    query = placements.select().where(placements.c.attempt_id == attempt_id)
    return tx.all(query.order_by(placements.c.node_rank))


def start(tx: Tx, run_id: str, slots: Mapping[str, Sequence[int]]) -> None:
    """Begin a queued run's next attempt on these slots, by worker id in the order of nodes."""
    run = tx.get(runs, run_id)
    chosen = [tx.get(workers, worker_id) for worker_id in slots]
    resume_from, weights_only = checkpoints.resume_point(tx, run)
    trainer = RunSpec.model_validate(run.spec).trainer
    attempt_id = tx.insert(
        attempts,
        id=new_id(),
        run_id=run.id,
        number=run.attempts + 1,
        started_at=tx.now,
        master_address=chosen[0].address,
        resume_from=resume_from,
        weights_only=weights_only,
        heeds_stop=trainer is not None,
    )
    for node_rank, worker in enumerate(chosen):
        _place(tx, attempt_id, node_rank, worker, slots[worker.id])
    # An absolute `dir` replaces the worker's root, and a relative one lies in it.
    root = PurePosixPath(chosen[0].checkpoint_root, (trainer and trainer.checkpoint.dir) or "")
    # Until something has been saved, the folder may move with the run.
    settled = run.run_dir and (run.script_state or checkpoints.of_run(tx, run.id))
    tx.update(
        runs,
        run.id,
        attempts=run.attempts + 1,
        run_dir=run.run_dir if settled else str(root / run.id),
        home_worker=run.home_worker if resume_from else chosen[0].id,
        step_time=None,
    )
    names = ", ".join(worker.name for worker in chosen[:8]) + ", ..." * (len(chosen) > 8)
    change_state(tx, run.id, "starting", "scheduled", f"attempt {run.attempts + 1} on {names}")


def note_running(tx: Tx, run_id: str) -> None:
    if tx.scalar(_STATE, run=run_id) == "starting":
        change_state(tx, run_id, "running", "progress", "the ranks are running")


def stop(
    tx: Tx,
    settings: ServiceSettings,
    attempt_id: str,
    want: Literal["save_and_stop", "kill"],
    why: Stop,
) -> None:
    """Order a live attempt to stop. A second order can harden the first, and never softens it."""
    attempt = tx.get(attempts, attempt_id)
    if any(node.pulse_at is None for node in nodes(tx, attempt_id)):
        want = "kill"  # A job that is not whole has nothing to save.
    if attempt.want != "kill":
        deadline = attempt.stop_deadline or tx.now + settings.stop_timeout
        tx.update(attempts, attempt_id, want=want, stop_deadline=deadline)
    earlier = attempt.stop and attempt.stop["cause"]
    if not earlier or _PRECEDENCE.get(why.cause, 0) > _PRECEDENCE.get(earlier, 0):
        tx.update(attempts, attempt_id, stop=why.model_dump())
        _change_state(tx, attempt.run_id, "stopping", why, why.reason.partition("\n")[0])


def stop_request(deadline: float | None) -> int | None:
    """The number by which a job and the service know a stop."""
    return None if deadline is None else round(deadline * 1000)


def call_off_stop(tx: Tx, attempt_id: str, request: object, why: str) -> None:
    """The job could not save, and trains on. A stop that has since become another stands."""
    attempt = tx.get(attempts, attempt_id)
    if attempt.want != "save_and_stop" or request != stop_request(attempt.stop_deadline):
        return
    tx.update(attempts, attempt_id, want="run", stop=None, stop_deadline=None)
    undone = "paused" if attempt.stop["cause"] == "pause" else "requeued"
    reason = f"not {undone}: {why}. Make room and ask again, or cancel the run"
    if attempt.stop["cause"] == "preempted":
        reason = f"not preempted: {why}. Make room, or its next checkpoint will fail too"
    change_state(tx, attempt.run_id, "running", "stop_failed", reason)


def requeue_on(tx: Tx, settings: ServiceSettings, worker_id: str, why: Stop) -> None:
    """Have a worker's runs save, and start again elsewhere."""
    running = HELD.where(placements.c.worker_id == worker_id, attempts.c.want == "run")
    for attempt in tx.all(running):
        stop(tx, settings, attempt.id, "save_and_stop", why)


def node_ended(tx: Tx, settings: ServiceSettings, placement_id: int, ended: Ended) -> None:
    """A node's processes are gone: free its slots, and stop the others unless it ended well."""
    tx.update(placements, placement_id, released=True, ended=ended.model_dump(), owed_capture=None)
    tx.execute(slot_claims.delete().where(slot_claims.c.placement_id == placement_id))
    placement = tx.get(placements, placement_id)
    attempt = tx.get(attempts, placement.attempt_id)
    if attempt.ended_at:
        _reconsider(tx, attempt)
        return
    if conclude_if_over(tx, settings, attempt.id):
        return
    node = _node_end(placement)
    if node.result == "stopped":
        why = Stop(cause="requeue", reason=f"the worker {node.worker} is leaving")
        stop(tx, settings, attempt.id, "save_and_stop", why)
    elif node.result == "failed" or (node.result is None and ended.exit_code != 0):
        # Which failure came first is known only when all nodes have ended.
        why = Stop(cause="crash", reason=f"the job failed on {node.worker}; ending the other nodes")
        stop(tx, settings, attempt.id, "kill", why)


def conclude_if_over(tx: Tx, settings: ServiceSettings, attempt_id: str) -> bool:
    """End the attempt once every node has ended or been given up, and decide what follows."""
    placed = nodes(tx, attempt_id)
    if not all(node.released or node.lost for node in placed):
        return False
    attempt = tx.get(attempts, attempt_id)
    run = tx.get(runs, attempt.run_id)
    verdict = recovery.judge(
        RunSpec.model_validate(run.spec),
        attempt.stop and Stop.model_validate(attempt.stop),
        [_node_end(node) for node in placed],
        _history(tx, run, attempt, placed),
    )
    why = verdict.why
    asked = captures.c.attempt_id == attempt_id, captures.c.trigger != "crash"
    tx.execute(captures.delete().where(*asked))
    stall = reports.find(tx, attempt.stall_id) if attempt.want != "kill" else None
    if stall and (stall.at_exit or why.cause == "completed"):  # It was only slow to end.
        reports.save(tx, stall.id, attempt, policy.recovered(stall))
        data = {"report_id": stall.id, "cause": stall.cause}
        events.record(tx, run.id, "hang_recovered", "the job has ended by itself", data=data)
    tx.update(attempts, attempt_id, signature=why.signature and why.signature.model_dump())
    if why.cause in FAILURES:
        wait = recovery.backoff(run.failures + 1, settings.backoff, settings.max_backoff)
        tx.update(runs, run.id, failures=run.failures + 1, not_before=tx.now + wait)
    close(tx, attempt, verdict)
    for host in why.blamed_hosts:
        quarantine.blame(tx, settings, run, host, why.reason.partition("\n")[0])
    return True


def close(tx: Tx, attempt: Row, verdict: recovery.Verdict) -> None:
    """Record the attempt's end, and the state in which that leaves its run."""
    why = verdict.why
    ending = {"ended_at": tx.now, "stall_id": None, "result": why.cause, "reason": why.reason}
    tx.update(attempts, attempt.id, **ending)
    _change_state(tx, attempt.run_id, verdict.state, why, why.reason)


def _change_state(tx: Tx, run_id: str, state: RunState, why: Stop, reason: str) -> None:
    change_state(tx, run_id, state, why.cause, reason, actor=why.actor, report_id=why.report_id)


def _reconsider(tx: Tx, attempt: Row) -> None:
    """A node that was given up has told its end. It may have finished the run meanwhile."""
    run = tx.get(runs, attempt.run_id)
    if attempt.number < run.attempts or run.state in ("succeeded", "cancelled"):
        return
    tx.update(runs, run.id, not_before=0)
    ends = [_node_end(node) for node in nodes(tx, attempt.id)]
    if recovery.is_complete(RunSpec.model_validate(run.spec), ends):
        reason = "the run completed while its worker was out of reach"
        tx.update(attempts, attempt.id, result="completed", reason=reason)
        change_state(tx, run.id, "succeeded", "completed", reason)


def _place(tx: Tx, attempt_id: str, node_rank: int, worker: Row, slots: Sequence[int]) -> None:
    placement_id = tx.insert(
        placements,
        attempt_id=attempt_id,
        node_rank=node_rank,
        worker_id=worker.id,
        worker_name=worker.name,
        host=worker.host,
        slots=list(slots),
    )
    claims = [
        {"worker_id": worker.id, "slot": slot, "placement_id": placement_id} for slot in slots
    ]
    tx.insert_many(slot_claims, claims)


def _node_end(node: Row) -> NodeEnd:
    return NodeEnd(
        worker=node.worker_name,
        host=node.host,
        outcome=node.outcome and Outcome.model_validate(node.outcome),
        ended=node.ended and Ended.model_validate(node.ended),
        gone="lost" if node.lost else "interrupted" if node.interrupted else None,
    )


def _may_have_launched(node: Row) -> bool:
    return node.pulse_at is not None or bool(node.ended and node.ended["exit_code"])


def _history(tx: Tx, run: Row, attempt: Row, placed: Sequence[Row]) -> recovery.History:
    earlier = (
        sa.select(attempts.c.signature)
        .where(attempts.c.run_id == run.id, attempts.c.result.in_(FAILURES))
        .order_by(attempts.c.number.desc())
        .limit(run.failures)
    )
    saved = checkpoints.of_run(tx, run.id)
    return recovery.History(
        failures=run.failures,
        signatures=[Signature.model_validate(found) for found in tx.column(earlier) if found],
        step=attempt.last_step,
        saved_step=saved[-1].step if saved else attempt.first_step or 0,
        seconds=tx.now - attempt.started_at,
        at_stake=not run.script_state and all(map(_may_have_launched, placed)),
    )
