"""Takes in what workers deliver: in order, and each record once."""

from collections.abc import Sequence
from itertools import compress, groupby

import numpy as np
import sqlalchemy as sa

from stagewatch.protocol import worker as protocol
from stagewatch.protocol.job import Notice, Outcome, Saved, Started
from stagewatch.protocol.worker import Delivery, Ended, LogLines, Receipt, Record

from ..errors import NotFound
from ..masking import redactor_of
from ..settings import ServiceSettings
from ..store import logs, tables
from ..store.database import Row, Tx
from ..store.reduction import Points, make_points
from . import (
    adoption,
    attempts,
    checkpoints,
    notices,
    own_checkpoints,
    profiles,
    progress,
    supervision,
)

TOLERATED_SKEW = 5
"""Seconds. A smaller difference between two clocks cannot be told from a delay in transit."""

_PLACEMENT = tables.placements.select().where(
    tables.placements.c.attempt_id == sa.bindparam("attempt"),
    tables.placements.c.worker_id == sa.bindparam("worker"),
)
_ATTEMPT = (
    sa.select(
        *tables.attempts.c["id", "run_id", "number", "ended_at", "resume_from", "weights_only"],
        tables.attempts.c.stall_id,
        *tables.runs.c["state", "spec"],
    )
    .join(tables.runs)
    .where(tables.attempts.c.id == sa.bindparam("attempt"))
)


def placement_of(tx: Tx, worker_id: str, attempt_id: str) -> Row:
    if placement := tx.one(_PLACEMENT, attempt=attempt_id, worker=worker_id):
        return placement
    raise NotFound(f"this worker has no part in an attempt {attempt_id!r}")


def deliver(tx: Tx, settings: ServiceSettings, worker_id: str, delivery: Delivery) -> Receipt:
    node = placement_of(tx, worker_id, delivery.attempt_id)
    if not (new := unseen(node, delivery)):
        return Receipt(next=node.next_record)
    attempt = store(tx, settings, node, new, skew_of(tx, delivery))
    ended = next((record for record in new if isinstance(record, Ended)), None)
    if ended and not node.released:
        if attempt.stall_id and ended.exit_code == 0 and node.stalled_seconds is None:
            supervision.note_progress(tx, attempt.id)  # It was only out of reach.
        attempts.node_ended(tx, settings, node.id, ended)
    tx.update(tables.placements, node.id, next_record=node.next_record + len(new))
    return Receipt(next=node.next_record + len(new))


def unseen(node: Row, delivery: Delivery) -> list[Record]:
    """None after a gap."""
    seen = node.next_record - delivery.first
    return delivery.records[seen:] if seen >= 0 else []


def skew_of(tx: Tx, delivery: Delivery) -> float:
    skew = 0 if delivery.clock is None else tx.now - delivery.clock
    return skew if abs(skew) > TOLERATED_SKEW else 0


def store(tx: Tx, settings: ServiceSettings, node: Row, new: Sequence[Record], skew: float) -> Row:
    """All but the node's end, which is only masked. Gives the attempt as it was before."""
    attempt = tx.execute(_ATTEMPT, {"attempt": node.attempt_id}).one()
    redactor, worded = redactor_of(attempt.spec), LogLines | Notice | Outcome | Ended
    new = [redactor.scrub(r) if isinstance(r, worded) else r for r in new]
    if lines := [record for record in new if isinstance(record, LogLines)]:
        for record in lines:
            record.time += skew
        logs.append(tx, attempt.run_id, attempt.number, lines, settings.max_log_bytes)
    if not node.released:
        rest = [record for record in new if not isinstance(record, LogLines | Ended)]
        if attempt.ended_at is None or not adoption.is_overtaken(tx, attempt):
            _take(tx, settings, attempt, node, rest, skew)
        else:
            adoption.fill_in_points(tx, attempt, _gather(tx, attempt.run_id, rest, skew))
            for saved in (record for record in rest if isinstance(record, Saved)):
                adoption.take_late_checkpoint(tx, settings, attempt, node.worker_id, saved)
    return attempt


def _take(
    tx: Tx,
    settings: ServiceSettings,
    attempt: Row,
    node: Row,
    records: Sequence[Record],
    skew: float,
) -> None:
    is_starting = attempt.state == "starting" and not attempt.ended_at
    for kind, group in groupby(records, type):
        if is_starting and kind in (Started, protocol.Points):
            attempts.note_running(tx, attempt.run_id)
        if kind is protocol.Points:
            batch = [record for record in group if isinstance(record, protocol.Points)]
            aside = {name for r in batch for name, s in r.series.items() if not s.counts_steps}
            progress.add_points(tx, attempt.id, _gather(tx, attempt.run_id, batch, skew), aside)
        else:
            for record in group:
                _apply(tx, settings, attempt, node, record)


def _apply(tx: Tx, settings: ServiceSettings, attempt: Row, node: Row, record: Record) -> None:
    match record:
        case Started():
            progress.begin(tx, attempt, record)
        case Saved() if attempt.ended_at:
            adoption.take_late_checkpoint(tx, settings, attempt, node.worker_id, record)
        case Saved():
            checkpoints.publish(tx, attempt.run_id, attempt.number, node.worker_id, record)
        case protocol.OwnCheckpoints():
            own_checkpoints.take(tx, attempt, node.worker_id, record)
        case protocol.Profiled() | protocol.Judged():
            profiles.take(tx, attempt, node, record)
        case Notice():
            notices.take(tx, attempt, record)
        case Outcome():
            earlier = tx.get(tables.placements, node.id).outcome
            if not earlier or earlier["result"] != "failed":
                tx.update(tables.placements, node.id, outcome=record.model_dump())


def _gather(tx: Tx, run_id: str, records: Sequence[Record], skew: float) -> dict[str, Points]:
    """The points among the records, as one array for each series."""
    parts: dict[str, tuple[list[int], list[float], list[float]]] = {}
    for record in (record for record in records if isinstance(record, protocol.Points)):
        for name, series in record.series.items():
            steps, times, values = parts.setdefault(name, ([], [], []))
            steps += series.steps
            times += series.times
            values += series.values
    gathered = {}
    for name, (steps, times, values) in parts.items():
        if steps and not 0 <= min(steps) <= max(steps) <= protocol.MAX_STEP:
            good = [0 <= step <= protocol.MAX_STEP for step in steps]
            why = f"{name[:60]!r} at step {steps[good.index(False)]}: steps must be from 0 to 2**53"
            progress.warn_of_dropped(tx, run_id, why)
            steps = list(compress(steps, good))
            times, values = list(compress(times, good)), list(compress(values, good))
        if steps:
            gathered[name] = points = make_points(steps, times, values)
            points["time"] = np.where(np.isfinite(points["time"]), points["time"] + skew, tx.now)
    return gathered
