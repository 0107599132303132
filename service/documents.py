"""Named, versioned run configs and curricula."""

import re
from typing import Any, Literal

import sqlalchemy as sa

from stagewatch.config.check import stored_curriculum
from stagewatch.protocol.views import Stored, Token

from .errors import Conflict, Invalid, NotFound
from .masking import masked
from .store.database import Row, Tx, view_of
from .store.tables import documents
from .tokens import require_owner

Kind = Literal["config", "curriculum"]
_PINNED = re.compile(r"(.+)@(\d{1,9})", re.ASCII)
_SHOWN_USERS = 5


def find(tx: Tx, kind: Kind, name: str, version: int | None = None) -> Row | None:
    """By default the newest version."""
    query = documents.select().where(_named(kind, name)).order_by(documents.c.version.desc())
    if version is not None:
        query = query.where(documents.c.version == version)
    return tx.one(query.limit(1))


def get(tx: Tx, kind: Kind, name: str, version: int | None = None) -> Row:
    if row := find(tx, kind, name, version):
        return row
    if newest := find(tx, kind, name):
        raise NotFound(f"the {kind} {name!r} has versions 1 to {newest.version}, not {version}")
    raise NotFound(f"there is no {kind} named {name!r}")


def referred_to(tx: Tx, kind: Kind, reference: str, version: int | None = None) -> Row:
    """By NAME or NAME@VERSION. The first release let a name itself look like the latter."""
    if (pinned := _PINNED.fullmatch(reference)) and not find(tx, kind, reference):
        if version not in (None, int(pinned[2])):
            raise Invalid("version", f"is {version}, but {reference!r} names another; give one")
        return get(tx, kind, pinned[1], int(pinned[2]))
    return get(tx, kind, reference, version)


def versions(tx: Tx, kind: Kind, name: str) -> list[Stored]:
    get(tx, kind, name)
    query = documents.select().where(_named(kind, name)).order_by(documents.c.version)
    return [view(row) for row in tx.all(query)]


def newest_versions(tx: Tx, kind: Kind) -> list[Stored]:
    newest = (
        sa.select(documents.c.kind, documents.c.name, sa.func.max(documents.c.version))
        .where(documents.c.kind == kind)
        .group_by(documents.c.kind, documents.c.name)
    )
    key = sa.tuple_(documents.c.kind, documents.c.name, documents.c.version)
    query = documents.select().where(key.in_(newest.correlate(None))).order_by(documents.c.name)
    return [view(row) for row in tx.all(query)]


def add_version(
    tx: Tx,
    kind: Kind,
    name: str,
    spec: dict[str, Any],
    caller: Token,
    text: str | None = None,
    *,
    key: str | None = None,
    only_if_changed: bool = False,
) -> Stored:
    """`key` is the request's Idempotency-Key, which counts for this name alone."""
    newest = find(tx, kind, name)
    if not newest and _PINNED.fullmatch(name):
        raise Invalid("name", "must not end in @ and a number, which is how a version is named")
    owner = newest.owner if newest else caller.name
    require_owner(caller, owner, f"the {kind} {name!r}")
    with_key = documents.select().where(_named(kind, name), documents.c.idempotency_key == key)
    if key and (made := tx.one(with_key)):
        if made.spec != spec:
            raise Conflict(
                f"this Idempotency-Key made version {made.version} from another request; "
                "use a new key"
            )
        return view(made)
    if only_if_changed and newest and newest.spec == spec and not _new_comments(newest.text, text):
        return view(newest)
    version = newest.version + 1 if newest else 1
    place = {"kind": kind, "name": name, "version": version}
    content = {"spec": spec, "text": text, "idempotency_key": key}
    tx.insert(documents, **place, **content, owner=owner, created_at=tx.now)
    return view(get(tx, kind, name))


def delete(tx: Tx, kind: Kind, name: str, caller: Token) -> None:
    require_owner(caller, get(tx, kind, name).owner, f"the {kind} {name!r}")
    if kind == "curriculum" and (users := _configs_using(tx, name)):
        shown = ", ".join(users[:_SHOWN_USERS]) + ", ..." * (len(users) > _SHOWN_USERS)
        raise Conflict(
            f"the curriculum {name!r} is used by stored configs, which would no longer run: "
            f"{shown}; delete those first"
        )
    tx.execute(documents.delete().where(_named(kind, name)))


def view(row: Row) -> Stored:
    return view_of(Stored, row, spec=masked(row.spec))


def _named(kind: Kind, name: str) -> sa.ColumnElement[bool]:
    return sa.and_(documents.c.kind == kind, documents.c.name == name)


def _new_comments(old: str | None, new: str | None) -> bool:
    return re.findall(r"#.*\S", old or "") != re.findall(r"#.*\S", new or "")


def _configs_using(tx: Tx, curriculum: str) -> list[str]:
    """As NAME@VERSION. An old version counts, since it can still be submitted."""
    query = sa.select(*documents.c["name", "version", "spec"]).where(documents.c.kind == "config")
    uses = re.compile(rf"{re.escape(curriculum)}(@\d+)?")
    return [
        f"{config.name}@{config.version}"
        for config in tx.all(query.order_by(documents.c.name, documents.c.version))
        if uses.fullmatch(stored_curriculum(config.spec) or "")
    ]
