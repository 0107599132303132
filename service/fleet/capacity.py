"""The fleet and the queue, as the scheduler sees them."""

import sqlalchemy as sa

from ..settings import ServiceSettings
from ..store.database import Row, Tx
from ..store.tables import quarantines, slot_claims, workers
from .placement import Demand, Node

CLAIMED_SLOTS = (
    sa.select(sa.func.count()).where(slot_claims.c.worker_id == workers.c.id).scalar_subquery()
)
_READY = (
    sa.select(
        *workers.c["id", "host", "slots"],
        workers.c.slots - CLAIMED_SLOTS,
        sa.type_coerce(workers.c.gpus, sa.Text) != "[]",
        workers.c.only_run,
        quarantines.c.host.is_not(None),
    )
    .outerjoin(quarantines, quarantines.c.host == workers.c.host)
    .where(~workers.c.draining, ~workers.c.leaving)
    .where(workers.c.last_heartbeat >= sa.bindparam("since"))
    .order_by(workers.c.name)
)


def ready_nodes(tx: Tx, settings: ServiceSettings) -> list[Node]:
    return [Node(*row) for row in tx.all(_READY, since=tx.now - settings.silent_after)]


def demand_of(run: Row, now: float) -> Demand:
    return Demand(
        run_id=run.id,
        ranks=run.ranks,
        node_multiple=run.node_multiple,
        nodes=run.nodes,
        dedicated=run.dedicated,
        home_worker=run.home_worker,
        backing_off=run.not_before > now,
    )
