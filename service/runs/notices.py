"""Warnings about a job: those its nodes send, and those that only all nodes together show."""

from itertools import groupby
from typing import get_args

import sqlalchemy as sa

from stagewatch.diagnosis.symptoms import find_symptoms
from stagewatch.protocol.job import HEEDS_STOP, STOP_FAILED, Notice
from stagewatch.protocol.ranks import RankPulse
from stagewatch.protocol.views import RunState

from .. import events
from ..context import Service
from ..store import tables
from ..store.database import Row, Tx
from . import attempts, checkpoints

MAX_AT_ONCE = 20

_ATTEMPT, _NODE = tables.attempts.c, tables.placements.c
_ON_SEVERAL_NODES = sa.select(_NODE.attempt_id).where(_NODE.node_rank == 1, ~_NODE.released)
_PULSES = (
    sa.select(_ATTEMPT.id, _NODE.ranks)
    .join(tables.placements)
    .where(_ATTEMPT.ended_at.is_(None), _ATTEMPT.id.in_(_ON_SEVERAL_NODES.correlate(None)))
    .order_by(_ATTEMPT.run_id)
)


def take(tx: Tx, attempt: Row, notice: Notice) -> None:
    path = str(notice.data.get("path", ""))
    if notice.kind == "checkpoint_folder_used":
        tx.update(tables.runs, attempt.run_id, script_state=path)
        return
    if notice.kind == HEEDS_STOP:
        tx.update(tables.attempts, attempt.id, heeds_stop=True)
        return
    if notice.kind == "checkpoint_damaged":
        checkpoints.mark_damaged(tx, attempt.run_id, tables.checkpoints.c.path == path)
    if notice.kind == STOP_FAILED:
        attempts.call_off_stop(tx, attempt.id, notice.data.get("request"), notice.message)
    elif not _already_told(tx, attempt, notice):
        # A job's own words must not pass for a change of state, which webhooks act on.
        kind = "notice" if notice.kind in get_args(RunState) else notice.kind[:100]
        events.record(
            tx, attempt.run_id, kind, notice.message, level=notice.level, data=notice.data
        )


def compare_nodes(service: Service) -> None:
    """Look for stragglers and disagreeing transfers in the runs that span nodes."""
    with service.db.read() as tx:
        rows = tx.all(_PULSES)
    for attempt_id, group in groupby(rows, lambda row: row.id):
        pulses = [RankPulse(**pulse) for node in group for pulse in node.ranks]
        if found := find_symptoms(pulses):
            _record_if_live(service, attempt_id, found)


def _record_if_live(service: Service, attempt_id: str, found: list[Notice]) -> None:
    with service.db.write() as tx:
        if attempt := tx.one(tables.attempts.select().filter_by(id=attempt_id, ended_at=None)):
            for notice in found[:MAX_AT_ONCE]:
                take(tx, attempt, notice)


def _already_told(tx: Tx, attempt: Row, notice: Notice) -> bool:
    if (key := notice.data.get("key")) is None:
        return False
    told = tables.events.c
    alike = sa.select(told.data).where(
        told.run_id == attempt.run_id, told.attempt == attempt.number, told.kind == notice.kind
    )
    return any(data.get("key") == key for data in tx.column(alike))
