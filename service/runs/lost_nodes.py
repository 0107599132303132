"""When a stalled attempt stops waiting for workers that do not answer.

Such a worker's machine may be dead, which is not worth `kill_after` of waiting. It may also be cut
off from the service alone, with its ranks in a healthy pause.
"""

from dataclasses import replace

from stagewatch.diagnosis import policy
from stagewatch.diagnosis.evidence import Bundle
from stagewatch.report.model import Report

from ..fleet.capacity import demand_of, ready_nodes
from ..fleet.liveness import Liveness
from ..fleet.placement import fits
from ..settings import ServiceSettings
from ..store import tables
from ..store.database import Row, Tx
from . import attempts


def to_give_up(
    tx: Tx,
    settings: ServiceSettings,
    attempt: Row,
    stalled_since: float,
    bundle: Bundle,
    report: Report,
) -> list[Row]:
    """The lost nodes of a `node_lost` report, once it is confirmed or they look dead."""
    liveness = Liveness.of(tx, settings)
    nodes = [node for node in attempts.nodes(tx, attempt.id) if not (node.released or node.lost)]
    lost = [node for node in nodes if liveness.lost(node.pulse_at or 0)]
    if report.status == "confirmed":
        return lost
    # A job stops when a machine dies. If it went on, the worker was only cut off.
    together = any(abs(stalled_since - (n.pulse_at or 0)) <= settings.worker_timeout for n in lost)
    if not together or not liveness.lost(stalled_since) or policy.patience_left(bundle):
        return []
    if all(liveness.silent(node.pulse_at or 0) for node in nodes):
        return lost if _could_restart(tx, settings, attempt.run_id) else []
    return lost if report.victims else []


def _could_restart(tx: Tx, settings: ServiceSettings, run_id: str) -> bool:
    """If not, ending an attempt that nobody can see gains nothing, and it may be training well."""
    demand = demand_of(tx.get(tables.runs, run_id), tx.now)
    owners = (run_id,) if demand.dedicated else (run_id, None)
    usable = [node for node in ready_nodes(tx, settings) if node.only_run in owners]
    return fits(demand, [replace(node, slots=node.free) for node in usable])
