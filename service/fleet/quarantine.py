"""Keeps runs off hosts that keep failing. A host is known by its name, whatever worker it runs."""

import sqlalchemy as sa

from stagewatch.protocol.views import Quarantine
from stagewatch.report.wording import counted

from .. import events
from ..errors import NotFound
from ..settings import ServiceSettings
from ..store.database import Row, Tx, view_of
from ..store.tables import faults, quarantines
from .capacity import demand_of, ready_nodes
from .placement import fits, usable_by

MEMORY_SECONDS = 24 * 3600


def blame(tx: Tx, settings: ServiceSettings, run: Row, host: str, reason: str) -> None:
    """Count an infrastructure fault of this run against a host."""
    tx.execute(faults.delete().where(faults.c.time < tx.now - MEMORY_SECONDS))
    tx.insert(faults, host=host, time=tx.now)
    count = tx.scalar(sa.select(sa.func.count()).where(faults.c.host == host))
    if count < settings.quarantine_after or host in {known.host for known in listed(tx)}:
        return
    summary = f"{counted(count, 'infrastructure fault')} in a day"
    demand = demand_of(run, tx.now)
    others = [n for n in ready_nodes(tx, settings) if n.host != host and not n.quarantined]
    # A dedicated run gets its hosts from a cluster scheduler, which has others to give.
    if run.dedicated or fits(demand, usable_by(demand, others)):
        tx.insert(quarantines, host=host, reason=f"{summary}; last: {reason}", created_at=tx.now)
        kind, message = "quarantine", f"the host {host} is quarantined after {summary}"
    else:
        kind, message = "faulty_host", f"{host} had {summary}, but the run has nowhere else to go"
    events.record(tx, run.id, kind, message, level="warning", data={"host": host})


def listed(tx: Tx) -> list[Quarantine]:
    rows = tx.all(quarantines.select().order_by(quarantines.c.host))
    return [view_of(Quarantine, row) for row in rows]


def lift(tx: Tx, host: str) -> None:
    if not tx.execute(quarantines.delete().where(quarantines.c.host == host)).rowcount:
        raise NotFound(f"the host {host!r} is not quarantined")
    tx.execute(faults.delete().where(faults.c.host == host))
