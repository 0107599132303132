"""Ordering evidence from an attempt's nodes, and merging what comes back."""

import zlib
from typing import Literal

import sqlalchemy as sa

from stagewatch.diagnosis.evidence import NodeEvidence
from stagewatch.diagnosis.nodes import stand_in
from stagewatch.protocol.worker import LAST_EVIDENCE

from ..fleet.liveness import Liveness
from ..store.database import Row, Tx, new_id
from ..store.tables import attempts, captures, node_evidence, placements
from .attempts import nodes
from .lookup import last_pulses

Trigger = Literal["stall", "dump", "crash"]
LAST_EVIDENCE_SECONDS = 2.0
"""How long after an attempt's end the evidence of its dead ranks may still come."""


def pending(tx: Tx, attempt_id: str) -> Row | None:
    return tx.one(captures.select().where(captures.c.attempt_id == attempt_id))


def order(tx: Tx, attempt_id: str, trigger: Trigger, report_id: str, stalled: float | None) -> None:
    """Replaces any capture that the attempt's nodes are still answering."""
    drop(tx, attempt_id)
    number = tx.get(attempts, attempt_id).captures + 1
    tx.update(attempts, attempt_id, captures=number)
    tx.insert(
        captures,
        attempt_id=attempt_id,
        number=number,
        trigger=trigger,
        report_id=report_id,
        stalled_seconds=stalled,
        ordered_at=tx.now,
    )
    if trigger != "crash":
        running = placements.update().filter_by(attempt_id=attempt_id, released=False)
        tx.execute(running, {"owed_capture": number})


def drop(tx: Tx, attempt_id: str) -> None:
    tx.execute(captures.delete().where(captures.c.attempt_id == attempt_id))
    own = placements.update().where(placements.c.attempt_id == attempt_id)
    tx.execute(own, {"owed_capture": None})


def receive(tx: Tx, node: Row, number: int, compressed: bytes) -> None:
    """Evidence that comes after its capture was closed is of no more use."""
    if number == LAST_EVIDENCE:
        wanted = _order_after_crash(tx, node)
    else:
        wanted = node.owed_capture == number and pending(tx, node.attempt_id) is not None
    if wanted:
        key = {"attempt_id": node.attempt_id, "node_rank": node.node_rank}
        tx.insert(node_evidence, **key, evidence=compressed)
        tx.update(placements, node.id, owed_capture=None)


def _order_after_crash(tx: Tx, node: Row) -> bool:
    """The first node's evidence opens the capture. False where this node's is of no use."""
    attempt = tx.get(attempts, node.attempt_id)
    if (attempt.result or (attempt.stop or {}).get("cause", "crash")) != "crash":
        return False
    capture = pending(tx, attempt.id)
    if capture is None or capture.trigger != "crash":
        if attempt.ended_at and attempt.ended_at < tx.now - LAST_EVIDENCE_SECONDS:
            return False
        order(tx, attempt.id, "crash", attempt.stall_id or new_id(), None)
    sent = node_evidence.select().filter_by(attempt_id=attempt.id, node_rank=node.node_rank)
    return tx.one(sent) is None


def merged(tx: Tx, attempt_id: str, liveness: Liveness) -> list[NodeEvidence]:
    """Every node's evidence; for a node that sent none, what was last known of it."""
    query = sa.select(node_evidence).where(node_evidence.c.attempt_id == attempt_id)
    sent = {row.node_rank: row.evidence for row in tx.all(query)}
    return [
        NodeEvidence.model_validate_json(zlib.decompress(sent[node.node_rank]))
        if node.node_rank in sent
        else _stand_in(node, liveness)
        for node in nodes(tx, attempt_id)
    ]


def _stand_in(node: Row, liveness: Liveness) -> NodeEvidence:
    if node.released:
        return stand_in(node.host, last_pulses(node), "ended", node.ended["exit_code"])
    silent = liveness.silent(node.pulse_at or 0)
    return stand_in(node.host, last_pulses(node), "lost" if silent else "late")
