"""What a run leaves to be read: its reports, events, metrics and log."""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, UniqueConstraint

from ..columns import Json, Serial, Words
from .declaring import key, parent, required, table

reports = table(
    "reports",
    key("number", Serial),
    required("id", Words, unique=True),
    parent("run_id", "runs.id", index=True),
    required("attempt", BigInteger),
    required("created_at", Double),
    required("status", Words),
    required("cause", Words),
    Column("kind", Words),  # slowdown or profile; null for a hang or a dump.
    required("report", Words),
    required("bundle", LargeBinary),  # JSON, through zlib.
)

events = table(
    "events",
    key("id", Serial),
    parent("run_id", "runs.id"),
    required("time", Double),
    required("kind", Words),
    required("level", Words),
    required("message", Words),
    Column("actor", Words),
    Column("attempt", BigInteger),
    Column("step", BigInteger),
    required("data", Json),
    Index(None, "run_id", "id"),
)

series = table(
    "series",
    key("id", Serial),
    parent("run_id", "runs.id"),
    required("name", Words),
    required("attempt", BigInteger),  # The last to write to it.
    Column("last_step", BigInteger),
    Column("tail_step", BigInteger),  # Where the chunks that are not yet full begin.
    required("tail_chunks", BigInteger, default=0),
    required("tail_points", BigInteger, default=0),
    UniqueConstraint("run_id", "name"),
)

metric_chunks = table(
    "metric_chunks",
    parent("series_id", "series.id", BigInteger, primary_key=True),
    key("last_step", BigInteger),
    required("first_step", BigInteger),
    required("size", BigInteger),
    Column("outline", LargeBinary),  # Before `points`, so that SQLite reads it without them.
    required("points", LargeBinary),
)

log_chunks = table(
    "log_chunks",
    parent("run_id", "runs.id", primary_key=True),
    key("last_line", BigInteger),
    required("first_line", BigInteger),
    required("attempt", BigInteger),
    Column("rank", BigInteger),
    required("time", Double),
    required("size", BigInteger),
    required("text", Words),
    Index(None, "run_id", "rank", "last_line"),
)
