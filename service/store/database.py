"""Transactions, with one locking rule for both databases.

Writers take turns: `write` holds the database's one write lock (SQLite's own, or an advisory lock
on PostgreSQL), so what a writer has read stays true until it commits. Writes must therefore be
short, and slow work happens between two of them. Readers see a snapshot and wait for nobody.
"""

import math
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel

from stagewatch.errors import StagewatchError

Row: TypeAlias = sa.Row[*tuple[Any, ...]]
View = TypeVar("View", bound=BaseModel)

WRITE_LOCK_KEY = int.from_bytes(b"stgwatch")
LOCK_WAIT_SECONDS = 60
POOL_SIZE = 10
HEALTH_SECONDS = 3
"""A database is unhealthy while a write waits this long, and for this long after one failed."""


def new_id() -> str:
    return secrets.token_hex(8)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def view_of(model: type[View], row: Row, /, **values: Any) -> View:
    """Each field is the column of its name, unless it is given. Seconds become a `datetime`."""
    return model.model_validate(row._asdict() | values)


class _ById(NamedTuple):
    get: sa.Executable
    update: sa.Executable


@cache
def _statements(table: sa.Table) -> _ById:
    """Building a statement takes longer than running it."""
    row = table.c.id == sa.bindparam("row_id")
    return _ById(table.select().where(row), table.update().where(row))


@cache
def _insertion(table: sa.Table) -> sa.Executable:
    return table.insert()


@dataclass(frozen=True)
class Tx:
    connection: sa.Connection
    now: float
    """By the database's clock, on which all servers agree."""

    def execute(
        self,
        statement: sa.Executable,
        parameters: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        return self.connection.execute(statement, parameters)

    def one(self, statement: sa.Executable, **parameters: Any) -> Row | None:
        return self.execute(statement, parameters).first()

    def all(self, statement: sa.Executable, **parameters: Any) -> Sequence[Row]:
        return self.execute(statement, parameters).all()

    def column(self, statement: sa.Executable, **parameters: Any) -> list[Any]:
        return list(self.execute(statement, parameters).scalars())

    def scalar(self, statement: sa.Executable, **parameters: Any) -> Any:
        return self.execute(statement, parameters).scalar()

    def get(self, table: sa.Table, id: object) -> Row:
        """The row with this id, which must exist."""
        return self.execute(_statements(table).get, {"row_id": id}).one()

    def insert(self, table: sa.Table, /, **values: Any) -> Any:
        """Returns the new row's primary key."""
        key = self.execute(_insertion(table), values).inserted_primary_key
        assert key is not None
        return key[0]

    def insert_many(self, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self.execute(_insertion(table), rows)

    def update(self, table: sa.Table, id: object, /, **values: Any) -> None:
        self.execute(_statements(table).update, {"row_id": id, **values})

    def update_many(self, table: sa.Table, changes: Mapping[Any, Mapping[str, Any]]) -> None:
        """By id. Every row must change the same columns."""
        if changes:
            rows = [{"row_id": key, **values} for key, values in changes.items()]
            self.execute(_statements(table).update, rows)


class Database:
    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        self.engine = _engine(url)
        self._sqlite = self.engine.dialect.name == "sqlite"
        self._clock = clock
        # Threads queue here, rather than in SQLite's busy handler, which sleeps and polls.
        self._turn = threading.Lock()
        self._failed_at = -math.inf

    @contextmanager
    def read(self) -> Iterator[Tx]:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(
                "BEGIN" if self._sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            yield Tx(connection, self._now(connection))

    def one(self, statement: sa.Executable, **parameters: Any) -> Row | None:
        """A lone query needs no snapshot and no clock, which would cost more than it does."""
        with self.engine.connect() as connection:
            return connection.execute(statement, parameters).first()

    @contextmanager
    def write(self, *, durable: bool = True) -> Iterator[Tx]:
        """`durable=False` skips the wait for the disk, for what will be said again anyway."""
        with self._turn, self._noting_failure(), self.engine.begin() as connection:
            if self._sqlite:
                _set_durability(connection, durable)
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # The timeout frees the lock of a server that froze or vanished while it held it.
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout='{LOCK_WAIT_SECONDS}s';"
                    + ("" if durable else "SET LOCAL synchronous_commit=off;")
                    + f"SELECT pg_advisory_xact_lock({WRITE_LOCK_KEY})"
                )
            yield Tx(connection, self._now(connection))

    def can_write(self, change: Callable[[Tx], object]) -> bool:
        """A small trial may fit on a full disk where real writes do not, so those count too."""
        if not self._turn.acquire(timeout=HEALTH_SECONDS):
            return False
        self._turn.release()
        with suppress(sa.exc.SQLAlchemyError), self.write(durable=False) as tx:
            change(tx)
        return time.monotonic() > self._failed_at + HEALTH_SECONDS

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise  # The request's fault.
        except (sa.exc.DBAPIError, sa.exc.TimeoutError):
            self._failed_at = time.monotonic()
            raise

    def _now(self, connection: sa.Connection) -> float:
        if self._clock:
            return self._clock()
        if self._sqlite:
            return time.time()
        query = "SELECT extract(epoch FROM clock_timestamp())"
        return float(connection.exec_driver_sql(query).scalar_one())


def _engine(address: str) -> sa.Engine:
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    # Parameters stay out of error messages, because a spec may hold secrets.
    options: dict[str, Any] = {"hide_parameters": True, "pool_size": POOL_SIZE}
    if url.get_backend_name() in ("postgres", "postgresql"):
        try:
            url = url.set(drivername="postgresql+psycopg")
            return sa.create_engine(url, pool_pre_ping=True, **options)
        except ImportError:
            raise StagewatchError(
                "PostgreSQL needs its driver: pip install 'stagewatch[postgres]'"
            ) from None
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise StagewatchError(
            "STAGEWATCH_DATABASE_URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
        )
    # A connection drops its page cache whenever another has written, so the last one is reused.
    engine = sa.create_engine(
        url, connect_args={"timeout": LOCK_WAIT_SECONDS}, pool_use_lifo=True, **options
    )
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _set_durability(connection: sa.Connection, durable: bool) -> None:
    """SQLite keeps the setting for as long as the connection lives, and so does `info`."""
    if connection.info.get("durable") != durable:
        connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
        connection.info["durable"] = durable


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # `read` and `write` say BEGIN themselves.
    connection.execute("PRAGMA foreign_keys=ON")
    # Of two processes that switch a new file to WAL at once, one is refused without a wait.
    for tries_left in reversed(range(50)):
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                raise
            time.sleep(0.1)
