"""The webhooks that messages go to."""

import base64
import secrets
from urllib.parse import urlsplit

import sqlalchemy as sa

from stagewatch.protocol.webhooks import USUAL_TOPICS, NewWebhook, Webhook

from ..errors import Invalid, NotFound
from ..store.database import Row, Tx, moment, new_id
from ..store.tables import outbox, webhooks

MAX_WEBHOOKS = 100


def create(tx: Tx, wanted: NewWebhook, actor: str) -> Webhook:
    if len(tx.column(sa.select(webhooks.c.id))) >= MAX_WEBHOOKS:
        raise Invalid("url", f"there are {MAX_WEBHOOKS} webhooks, the limit; remove one first")
    shown_once = {
        "url": str(wanted.url),
        "secret": f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}",
    }
    webhook_id = tx.insert(
        webhooks,
        id=new_id(),
        format=wanted.format,
        events=wanted.events or USUAL_TOPICS,
        created_by=actor,
        created_at=tx.now,
        **shown_once,
    )
    return get(tx, webhook_id).model_copy(update=shown_once)


def get(tx: Tx, webhook_id: str) -> Webhook:
    if row := tx.one(webhooks.select().where(webhooks.c.id == webhook_id)):
        return _view(tx, row)
    raise NotFound(f"there is no webhook with the id {webhook_id!r}")


def listed(tx: Tx) -> list[Webhook]:
    return [_view(tx, row) for row in tx.all(webhooks.select().order_by(webhooks.c.created_at))]


def remove(tx: Tx, webhook_id: str) -> None:
    tx.execute(webhooks.delete().where(webhooks.c.id == get(tx, webhook_id).id))


def _view(tx: Tx, row: Row) -> Webhook:
    waiting = sa.select(outbox.c.last_error).where(outbox.c.webhook_id == row.id)
    errors = tx.column(waiting.order_by(outbox.c.tries.desc()))
    url = urlsplit(row.url)
    return Webhook(
        id=row.id,
        url=f"{url.scheme}://{url.netloc.rpartition('@')[2]}/…",
        format=row.format,
        events=row.events,
        created_by=row.created_by,
        created_at=moment(row.created_at),
        pending=len(errors),
        last_error=errors[0] if errors else None,
    )
