"""Log-in links and cookies. Each stands for a token, and stops working when that is revoked."""

import secrets
from typing import Literal

import sqlalchemy as sa

from stagewatch.protocol.views import Token

from .. import tokens
from ..store.database import Tx
from ..store.tables import sessions

Kind = Literal["link", "cookie"]

LIFETIMES: dict[Kind, int] = {"link": 3600, "cookie": 30 * 86400}
"""In seconds."""


def begin(tx: Tx, token: Token, kind: Kind) -> str:
    """Returns the secret, of which only a digest is stored."""
    tx.execute(sessions.delete().where(sessions.c.expires_at <= tx.now))
    secret = secrets.token_urlsafe(32)
    expiry = tx.now + LIFETIMES[kind]
    tx.insert(
        sessions, digest=tokens.digest(secret), token_id=token.id, kind=kind, expires_at=expiry
    )
    return secret


def find(tx: Tx, secret: str, kind: Kind) -> Token | None:
    query = sa.select(sessions.c.token_id).where(
        sessions.c.digest == tokens.digest(secret),
        sessions.c.kind == kind,
        sessions.c.expires_at > tx.now,
    )
    token_id = tx.scalar(query)
    return tokens.by_id(tx, token_id) if token_id else None


def end(tx: Tx, secret: str, kind: Kind) -> Token | None:
    """Returns the token that the secret stood for until now."""
    token = find(tx, secret, kind)
    if token:
        tx.execute(sessions.delete().where(sessions.c.digest == tokens.digest(secret)))
    return token
