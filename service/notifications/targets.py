"""The webhooks that messages go to."""

import base64
import secrets
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa
from pydantic import HttpUrl

from stagewatch.protocol.views import Token
from stagewatch.protocol.webhooks import USUAL_TOPICS, NewWebhook, Webhook

from ..errors import Forbidden, Invalid, NotFound
from ..store.database import Row, Tx, new_id, view_of
from ..store.tables import outbox, webhooks

MAX_WEBHOOKS = 100
"""Of each person."""


def create(tx: Tx, wanted: NewWebhook, caller: Token, allowed: Sequence[HttpUrl]) -> Webhook:
    by_admin = caller.role == "admin"
    scope = wanted.scope or ("all" if by_admin else "own")
    if not by_admin and scope == "all":
        raise Forbidden("only an admin may subscribe to all runs; set scope to own or team")
    if not (by_admin or is_allowed(str(wanted.url), allowed)):
        places = ", ".join(map(_without_secrets, map(str, allowed))) or "none"
        raise Forbidden(
            f"this URL is not at a target that an admin has allowed ({places}); ask one to add it "
            "to the server's STAGEWATCH_WEBHOOK_TARGETS"
        )
    if scope == "team" and caller.team is None:
        raise Invalid("scope", "is team, but your token is in no team; set it to own")
    if len(tx.column(sa.select(webhooks.c.id).filter_by(created_by=caller.name))) >= MAX_WEBHOOKS:
        raise Invalid("url", f"you have {MAX_WEBHOOKS} webhooks, the limit; remove one first")
    shown_once = {
        "url": str(wanted.url),
        "secret": f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}",
    }
    webhook_id = tx.insert(
        webhooks,
        id=new_id(),
        format=wanted.format,
        events=wanted.events or USUAL_TOPICS,
        scope=scope,
        team=caller.team,
        by_admin=by_admin,
        created_by=caller.name,
        created_at=tx.now,
        **shown_once,
    )
    return get(tx, webhook_id, caller).model_copy(update=shown_once)


def is_allowed(url: str, allowed: Sequence[HttpUrl]) -> bool:
    """Whether it has the scheme, host and port of one of them, and lies at or below its path."""
    wanted = HttpUrl(url)
    path = unquote(wanted.path or "").replace("\\", "/") + "/"
    return "/.." not in path and any(
        (wanted.scheme, wanted.host, wanted.port) == (target.scheme, target.host, target.port)
        and path.startswith(unquote(target.path or "").rstrip("/") + "/")
        for target in allowed
    )


def get(tx: Tx, webhook_id: str, caller: Token) -> Webhook:
    if row := tx.one(_seen_by(caller).where(webhooks.c.id == webhook_id)):
        return _view(tx, row)
    raise NotFound(f"you have no webhook with the id {webhook_id!r}")


def listed(tx: Tx, caller: Token) -> list[Webhook]:
    return [_view(tx, row) for row in tx.all(_seen_by(caller).order_by(webhooks.c.created_at))]


def remove(tx: Tx, webhook_id: str, caller: Token) -> None:
    tx.execute(webhooks.delete().where(webhooks.c.id == get(tx, webhook_id, caller).id))


def remove_orphans(tx: Tx, people: Collection[str]) -> None:
    """A user who has lost their last token hears no more. An admin's webhooks are the site's."""
    tx.execute(webhooks.delete().where(~webhooks.c.by_admin, webhooks.c.created_by.not_in(people)))


def _seen_by(caller: Token) -> sa.Select[*tuple[Any, ...]]:
    own = ~webhooks.c.by_admin & (webhooks.c.created_by == caller.name)
    return webhooks.select().where(sa.true() if caller.role == "admin" else own)


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/…"


def _view(tx: Tx, row: Row) -> Webhook:
    waiting = sa.select(outbox.c.last_error).where(outbox.c.webhook_id == row.id)
    errors = tx.column(waiting.order_by(outbox.c.tries.desc()))
    hidden = {"url": _without_secrets(row.url), "secret": None}
    return view_of(Webhook, row, **hidden, pending=len(errors), last_error=next(iter(errors), None))
