"""When a worker counts as silent or lost, and when a deadline has passed."""

from dataclasses import dataclass
from typing import Self

import sqlalchemy as sa

from ..settings import ServiceSettings
from ..store.database import Tx
from ..store.tables import grace

_GRACE = sa.select(grace.c.until)


@dataclass(frozen=True)
class Liveness:
    settings: ServiceSettings
    now: float
    in_grace: bool

    @classmethod
    def of(cls, tx: Tx, settings: ServiceSettings) -> Self:
        return cls(settings, tx.now, tx.now < (tx.scalar(_GRACE) or 0))

    def silent(self, heard_at: float) -> bool:
        return self.now - heard_at > self.settings.silent_after

    def lost(self, heard_at: float) -> bool:
        return self.expired(heard_at + self.settings.worker_timeout)

    def expired(self, deadline: float) -> bool:
        return self.now > deadline and not self.in_grace


def begin_grace(tx: Tx, settings: ServiceSettings) -> None:
    """Give workers time to call, after a time in which the service may not have heard them."""
    tx.execute(grace.delete())
    tx.insert(grace, id=1, until=tx.now + settings.start_grace)
