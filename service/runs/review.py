"""Turns finished captures into reports, and acts on them.

A capture is claimed briefly and diagnosed outside any transaction. The result counts only if the
capture is still the attempt's: progress, a newer capture or the attempt's end all remove it.
"""

from dataclasses import dataclass

import sqlalchemy as sa

from stagewatch.config.spec import RunSpec
from stagewatch.diagnosis import policy
from stagewatch.diagnosis.diagnose import diagnose
from stagewatch.diagnosis.evidence import Bundle, Capture
from stagewatch.report.model import Report

from .. import events, reports
from ..context import Service
from ..fleet.liveness import Liveness
from ..settings import ServiceSettings
from ..store import tables
from ..store.database import Row, Tx
from . import attempts, captures, goodput, lost_nodes, recovery
from .state import change_state

CLAIM_SECONDS = 60
"""After this long, another server may take over a capture."""
RETRY_SECONDS = 10

_UNCLAIMED = tables.captures.select().where(tables.captures.c.claimed_until < sa.bindparam("now"))


@dataclass(frozen=True)
class Case:
    spec: RunSpec
    bundle: Bundle
    previous: Report | None


def review_captures(service: Service) -> None:
    with service.db.read() as tx:
        if not (unclaimed := tx.all(_UNCLAIMED, now=tx.now)):
            return
        liveness = Liveness.of(tx, service.settings)
        finished = [capture for capture in unclaimed if _is_finished(tx, liveness, capture)]
    for capture in finished:
        with service.db.write(durable=False) as tx:
            if not _claim(tx, capture):
                continue
        try:
            _review(service, capture)
        except Exception:
            _try_afresh(service, capture)
            raise


def _is_finished(tx: Tx, liveness: Liveness, capture: Row) -> bool:
    """Whether no node is likely to add to it."""
    if capture.trigger == "crash":
        ended_at = tx.get(tables.attempts, capture.attempt_id).ended_at
        return ended_at is not None and ended_at + captures.LAST_EVIDENCE_SECONDS < tx.now
    return liveness.expired(capture.ordered_at + liveness.settings.capture_deadline) or all(
        node.owed_capture is None or liveness.lost(node.pulse_at or 0)
        for node in attempts.nodes(tx, capture.attempt_id)
    )


def _same(capture: Row) -> sa.ColumnElement[bool]:
    table = tables.captures
    return sa.and_(table.c.attempt_id == capture.attempt_id, table.c.number == capture.number)


def _is_current(tx: Tx, capture: Row) -> bool:
    return tx.one(tables.captures.select().where(_same(capture))) is not None


def _claim(tx: Tx, capture: Row) -> bool:
    free = tables.captures.update().where(_same(capture), tables.captures.c.claimed_until < tx.now)
    return tx.execute(free, {"claimed_until": tx.now + CLAIM_SECONDS}).rowcount == 1


def _try_afresh(service: Service, capture: Row) -> None:
    """Evidence that broke the diagnosis would break it again; new evidence may not."""
    with service.db.write() as tx:
        if _is_current(tx, capture):
            captures.drop(tx, capture.attempt_id)
            tx.update(tables.attempts, capture.attempt_id, next_capture_at=tx.now + RETRY_SECONDS)


def _review(service: Service, capture: Row) -> None:
    with service.db.read() as tx:
        if not _is_current(tx, capture):
            return
        case = _case(tx, service.settings, capture)
    if capture.trigger == "crash":
        _explain_death(service, capture, case)
        return
    if capture.trigger == "dump":
        review = policy.Review(diagnose(case.bundle), 0)
    else:
        limits = case.spec.watchdog
        review = policy.review(case.bundle, case.previous, limits.kill_after, limits.spares_working)
    report, compressed = review.report, reports.compress(case.bundle)
    with service.db.write() as tx:
        if not _is_current(tx, capture):
            return
        captures.drop(tx, capture.attempt_id)
        attempt = tx.get(tables.attempts, capture.attempt_id)
        if capture.trigger == "dump":
            reports.save(tx, capture.report_id, attempt, report, compressed)
            data = {"report_id": capture.report_id, "cause": report.cause}
            events.record(tx, attempt.run_id, "dump", "captured the ranks' stacks", data=data)
            return
        tx.update(tables.attempts, attempt.id, next_capture_at=tx.now + review.next_capture_in)
        _time_stall(tx, attempt.run_id, capture, case, review.confirmed_in)
        _act(tx, service.settings, attempt, case, report, compressed)


def _explain_death(service: Service, capture: Row, case: Case) -> None:
    """The rank that failed first, which the attempt's reason names, may well be innocent."""
    bundle = case.bundle.model_copy(update={"captures": case.bundle.captures[-1:]})
    report = policy.after_death(bundle, case.previous)
    compressed = reports.compress(bundle) if report and report.stalled_seconds is None else None
    with service.db.write() as tx:
        if not _is_current(tx, capture):
            return
        captures.drop(tx, capture.attempt_id)
        if report is None:
            return
        attempt = tx.get(tables.attempts, capture.attempt_id)
        reports.save(tx, capture.report_id, attempt, report, compressed)
        reason = f"{report.cause}: {report.summary}\n{attempt.reason}"
        tx.update(tables.attempts, attempt.id, reason=reason)
        if tx.get(tables.runs, attempt.run_id).reason == attempt.reason:
            tx.update(tables.runs, attempt.run_id, reason=reason)
        data = {"report_id": capture.report_id, "cause": report.cause}
        events.record(
            tx, attempt.run_id, "hang_confirmed", report.summary, level="error", data=data
        )


def _case(tx: Tx, settings: ServiceSettings, capture: Row) -> Case:
    run = tx.get(tables.runs, tx.get(tables.attempts, capture.attempt_id).run_id)
    spec = RunSpec.model_validate(run.spec)
    previous = reports.find(tx, capture.report_id)
    earlier = reports.bundle(tx, previous.id).captures[-1:] if previous else []
    nodes = captures.merged(tx, capture.attempt_id, Liveness.of(tx, settings))
    bundle = Bundle(
        world_size=run.ranks,
        builtin_trainer=spec.trainer is not None,
        captures=[*earlier, Capture(stalled_seconds=capture.stalled_seconds, nodes=nodes)],
    )
    return Case(spec, bundle, previous)


def _time_stall(tx: Tx, run_id: str, capture: Row, case: Case, confirmed_in: float | None) -> None:
    since, ends_at = capture.ordered_at - capture.stalled_seconds, None
    if confirmed_in is not None and case.spec.watchdog.on_hang != "report":
        ends_at = capture.ordered_at + confirmed_in
    tx.update(tables.runs, run_id, stalled_since=since, stall_ends_at=ends_at)


def _act(
    tx: Tx, settings: ServiceSettings, attempt: Row, case: Case, report: Report, bundle: bytes
) -> None:
    lost = []
    if report.cause == "node_lost" and report.status == "confirmed":
        # The stall may be far older than the silence, as in a long and healthy pause.
        lost = lost_nodes.overdue(tx, settings, attempt.id, case.spec.watchdog.kill_after)
        if not lost:
            report.status = "suspected"
            tx.update(tables.attempts, attempt.id, next_capture_at=tx.now + RETRY_SECONDS)
    reports.save(tx, attempt.stall_id, attempt, report, bundle)
    announce(tx, attempt, report, case.previous)
    reports_only = case.spec.watchdog.on_hang == "report"
    if attempt.want == "kill" or report.status != "confirmed" or reports_only:
        return
    why = recovery.hang(report, attempt.stall_id, case.bundle.captures[-1])
    if lost:
        lost_nodes.give_up(tx, settings, lost, why)
    else:
        attempts.stop(tx, settings, attempt.id, "kill", why)


def announce(tx: Tx, attempt: Row, report: Report, previous: Report | None) -> None:
    run = tx.get(tables.runs, attempt.run_id)
    if run.state in ("starting", "running"):
        if run.state == "running":  # A slow start has not counted as training.
            goodput.was_not_training(tx, run.id, report.stalled_seconds or 0, "stalled")
        change_state(tx, run.id, "stalled", "stall", report.summary, report_id=attempt.stall_id)
    elif run.state == "stalled":
        tx.update(tables.runs, run.id, reason=report.summary)
    if previous is None or (previous.status, previous.cause) != (report.status, report.cause):
        events.record(
            tx,
            run.id,
            f"hang_{report.status}",
            report.summary,
            level="error" if report.status == "confirmed" else "warning",
            data={"report_id": attempt.stall_id, "cause": report.cause},
        )
