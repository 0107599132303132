"""Access tokens. Only their digests are stored."""

import hashlib
import os
import secrets

import sqlalchemy as sa

from stagewatch.protocol.requests import NewToken
from stagewatch.protocol.views import Token
from stagewatch.settings import Settings

from .errors import Conflict, Forbidden, NotFound
from .store.database import Database, Row, Tx, new_id, view_of
from .store.tables import tokens

_VALID = tokens.select().where(tokens.c.revoked_at.is_(None))
_BY_DIGEST = _VALID.where(tokens.c.digest == sa.bindparam("digest"))


def digest(secret: str) -> str:
    """A fast hash is enough for secrets that are random."""
    return hashlib.sha256(secret.encode()).hexdigest()


def find(store: Tx | Database, secret: str) -> Token | None:
    row = store.one(_BY_DIGEST, digest=digest(secret))
    return view_of(Token, row) if row else None


def by_id(tx: Tx, token_id: str) -> Token | None:
    row = tx.one(_VALID.where(tokens.c.id == token_id))
    return view_of(Token, row) if row else None


def listed(tx: Tx) -> list[Token]:
    return [
        view_of(Token, row) for row in tx.all(_VALID.order_by(tokens.c.created_at, tokens.c.id))
    ]


def create(tx: Tx, new: NewToken, secret: str | None = None) -> Token:
    secret = secret or f"sw_{secrets.token_urlsafe(32)}"
    whose = new.model_dump()
    token_id = tx.insert(tokens, id=new_id(), digest=digest(secret), created_at=tx.now, **whose)
    return view_of(Token, tx.get(tokens, token_id)).model_copy(update={"token": secret})


def revoke(tx: Tx, token_id: str) -> None:
    if by_id(tx, token_id) is None:
        raise NotFound(f"there is no token with the id {token_id!r}")
    if [token.id for token in listed(tx) if token.role == "admin"] == [token_id]:
        raise Conflict("this is the last admin token; make another before you revoke it")
    tx.update(tokens, token_id, revoked_at=tx.now)


def ensure_admin(tx: Tx, settings: Settings) -> None:
    """Give a database that has no tokens its first, from the settings or made here."""
    if tx.one(tokens.select().limit(1)):
        return
    made = create(tx, NewToken(name="admin", role="admin"), settings.token)
    if settings.token is None:
        settings.token_file.unlink(missing_ok=True)
        descriptor = os.open(settings.token_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            print(made.token, file=file)


def require_owner(caller: Token, owner: str, what: str) -> None:
    if caller.role != "admin" and caller.name != owner:
        raise Forbidden(f"{what} belongs to {owner}; only they or an admin may do this")


def require_control(caller: Token, run: Row) -> None:
    if run.team is None:
        require_owner(caller, run.owner, f"run {run.id}")
    elif caller.role != "admin" and caller.name != run.owner and caller.team != run.team:
        raise Forbidden(
            f"run {run.id} belongs to {run.owner}; only they, the team {run.team} or an admin "
            "may do this"
        )
