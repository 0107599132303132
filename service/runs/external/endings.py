"""How the words of an external run's nodes, or their silence, end its attempts."""

from collections.abc import Sequence

import sqlalchemy as sa

from stagewatch.protocol.external import Ending, Part
from stagewatch.protocol.views import RunState
from stagewatch.protocol.worker import Ended
from stagewatch.report.wording import duration

from ... import events, reports
from ...fleet.liveness import Liveness
from ...settings import ServiceSettings
from ...store import tables
from ...store.database import Row, Tx
from .. import attempts, captures, recovery
from ..recovery import NodeEnd, Stop, Verdict
from ..state import change_state
from .parts import back_then, begin_attempt

_ATTEMPT, _NODE, _RUN = tables.attempts.c, tables.placements.c, tables.runs.c
_HEARD_AT = sa.func.coalesce(sa.func.max(_NODE.pulse_at), _ATTEMPT.started_at)
_SILENT = (
    sa.select(_ATTEMPT.id)
    .select_from(tables.attempts.join(tables.runs).outerjoin(tables.placements))
    .where(_ATTEMPT.ended_at.is_(None), _RUN.command.is_not(None), _RUN.waiting.is_(None))
    .group_by(_ATTEMPT.id, _ATTEMPT.started_at)
    .having(sa.bindparam("since", type_=sa.Double) > _HEARD_AT)
)
UNHEARD = "its watch cannot be heard: the job is gone, or only cut off from the server"
GIVEN_UP = "its watch is taken to be gone"
_EVENT = tables.events.c
_FELL_SILENT = sa.select(sa.func.max(_EVENT.time)).where(
    _EVENT.run_id == _RUN.id, _EVENT.kind == "watch_silent"
)
_LONG_SILENT = (
    sa.select(_ATTEMPT.id)
    .join(tables.runs)
    .where(_ATTEMPT.ended_at.is_(None), _RUN.waiting == UNHEARD)
    .where(sa.bindparam("since", type_=sa.Double) > _FELL_SILENT.scalar_subquery())
)


def node_ended(tx: Tx, node: Row, ended: Ended, ending: Ending | None) -> None:
    """There is no `ending` from a `watch` that was killed."""
    outcome = ending and ending.model_dump() | {"time": tx.now}
    last_words = {"ended": ended.model_dump(), "outcome": outcome}
    tx.update(tables.placements, node.id, released=True, owed_capture=None, **last_words)
    attempt, run = tx.get(tables.attempts, node.attempt_id), tx.get(tables.runs, node.run_id)
    nodes, failed = attempts.nodes(tx, attempt.id), not ending or ending.result != "succeeded"
    if attempt.ended_at is None:
        expected = max(each.outcome["nodes"] if each.outcome else 1 for each in nodes)
        if all(each.released for each in nodes) and len(nodes) >= expected:
            _conclude(tx, attempt)
    elif failed and run.state == "succeeded" and attempt.number == run.attempts:
        _conclude(tx, attempt)  # The others were heard sooner.


def make_way(tx: Tx, run_id: str, number: int) -> None:
    """A node speaks of a later attempt, so those before it are over."""
    if attempt := attempts.live(tx, run_id):
        _conclude(tx, attempt, following=number)
    elif tx.get(tables.runs, run_id).state != "cancelled":
        begin_attempt(tx, run_id, number)


def note_silences(tx: Tx, settings: ServiceSettings) -> None:
    """Silence ends no job. But nodes that have ended wait no longer for the others."""
    silent = tx.column(_SILENT, since=tx.now - settings.worker_timeout)
    gone = tx.column(_LONG_SILENT, since=tx.now - settings.watch_timeout)
    if (silent or gone) and Liveness.of(tx, settings).in_grace:
        return
    for attempt_id in gone:
        _give_up(tx, settings, tx.get(tables.attempts, attempt_id))
    for attempt in (tx.get(tables.attempts, attempt_id) for attempt_id in silent):
        ended = [node for node in attempts.nodes(tx, attempt.id) if node.released]
        if attempt.stop or ended:
            when = max((node.outcome["time"] for node in ended if node.outcome), default=tx.now)
            _conclude(back_then(tx, attempt.run_id, when), attempt)
        else:
            tx.update(tables.runs, attempt.run_id, waiting=UNHEARD)
            events.record(tx, attempt.run_id, "watch_silent", "its watch has fallen silent")


def take_back(tx: Tx, settings: ServiceSettings, part: Part, skew: float) -> None:
    """A `watch` that was given up is heard again, and has lived on since."""
    run = tx.get(tables.runs, part.run_id)
    if run.state != "failed" or run.attempts != part.attempt or not run.reason.startswith(GIVEN_UP):
        return
    attempt = tx.execute(
        tables.attempts.select().filter_by(run_id=run.id, number=part.attempt)
    ).one()
    if part.ending or part.seen + skew > attempt.ended_at + settings.worker_timeout:
        tx.update(tables.attempts, attempt.id, ended_at=None, result=None, reason=None)
        moving: RunState = "starting" if part.running_since is None else "running"
        state = "stalled" if attempt.stall_id else moving
        then = back_then(tx, run.id, attempt.ended_at)
        change_state(then, run.id, state, "progress", "its watch was only cut off")


def _give_up(tx: Tx, settings: ServiceSettings, attempt: Row) -> None:
    """As of its last word, so that the silence counts for no part of the goodput."""
    heard = max((node.pulse_at for node in attempts.nodes(tx, attempt.id)), default=tx.now)
    then = back_then(tx, attempt.run_id, heard)
    reason = (
        f"{GIVEN_UP} after a silence of {duration(settings.watch_timeout)}; "
        "if it is heard again, the run goes on"
    )
    captures.drop(tx, attempt.id)
    tx.update(tables.attempts, attempt.id, ended_at=then.now, result="node_lost", reason=reason)
    change_state(then, attempt.run_id, "failed", "node_lost", reason)


def _conclude(tx: Tx, attempt: Row, following: int | None = None) -> None:
    verdict = _judge(tx, attempt, attempts.nodes(tx, attempt.id), following is not None)
    captures.drop(tx, attempt.id)
    attempts.close(tx, attempt, verdict)
    if verdict.state == "queued":  # For no longer than this transaction: it is never scheduled.
        begin_attempt(tx, attempt.run_id, following or attempt.number + 1)


def _judge(tx: Tx, attempt: Row, nodes: Sequence[Row], restarted: bool) -> Verdict:
    ended = [node for node in nodes if node.released]
    endings = [Ending.model_validate(node.outcome) for node in ended if node.outcome]
    results = {node.outcome and node.outcome["result"] for node in ended}
    if results == {"succeeded"} and not (restarted or endings[0].restarts):
        return Verdict("succeeded", Stop(cause="completed", reason="the run completed"))
    if attempt.stop:
        verdict = Verdict("cancelled", Stop.model_validate(attempt.stop))
        unheard = "its watch cannot be heard, and ends the job if it is heard again"
        return verdict if ended or restarted else recovery.noting(verdict, unheard)
    state: RunState = "queued" if restarted or any(e.restarts for e in endings) else "failed"
    verdict = Verdict(state, _failure(tx, attempt, ended, hung="hung" in results))
    note = next((ending.note for ending in endings if ending.note), None)
    return recovery.noting(verdict, note) if note else verdict


def _failure(tx: Tx, attempt: Row, ended: Sequence[Row], hung: bool) -> Stop:
    report = attempt.stall_id and reports.find(tx, attempt.stall_id)
    if hung or (report and report.trigger == "crash"):
        reason = f"{report.cause}: {report.summary}" if report else "watch ended the hung job"
        return Stop(cause="hang" if hung else "crash", reason=reason, report_id=attempt.stall_id)
    if killed := [node for node in ended if not node.outcome]:
        reason = f"the watch on {killed[0].host} was killed, and its job with it"
        return Stop(cause="node_lost", reason=reason)
    failed = [node for node in ended if node.outcome["result"] != "succeeded"]
    if not failed:
        return Stop(cause="crash", reason="the job failed on a node that has not been heard")
    ends = [NodeEnd(node.host, node.host, ended=Ended(**node.ended)) for node in failed]
    return recovery.first_failure(ends).model_copy(update={"report_id": attempt.stall_id})
