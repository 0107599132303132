"""A run's history. An event is written in the transaction of what it tells."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from stagewatch.protocol.views import Event
from stagewatch.protocol.webhooks import Topic

from .notifications import outbox
from .store.database import Tx, view_of
from .store.tables import events, runs

Level = Literal["info", "warning", "error"]
MAX_MESSAGE_LENGTH = 50_000


def record(
    tx: Tx,
    run_id: str,
    kind: str,
    message: str,
    *,
    level: Level = "info",
    actor: str | None = None,
    step: int | None = None,
    data: Mapping[str, Any] | None = None,
    topic: Topic | None = None,
) -> None:
    """`step` is by default the run's. Webhooks know the event as `topic`, or else by its kind."""
    run = tx.get(runs, run_id)
    event_id = tx.insert(
        events,
        run_id=run_id,
        time=tx.now,
        kind=kind,
        level=level,
        message=message[:MAX_MESSAGE_LENGTH],
        actor=actor,
        attempt=run.attempts or None,
        step=run.step if step is None else step,
        data=dict(data or {}),
    )
    if topic or kind in get_args(Topic):
        outbox.enqueue(tx, run, topic or kind, view_of(Event, tx.get(events, event_id)))


def read(tx: Tx, run_id: str, after: int, limit: int, kinds: Sequence[str] = ()) -> list[Event]:
    query = events.select().where(events.c.run_id == run_id, events.c.id > after)
    if kinds:
        query = query.where(events.c.kind.in_(kinds))
    return [view_of(Event, row) for row in tx.all(query.order_by(events.c.id).limit(limit))]
