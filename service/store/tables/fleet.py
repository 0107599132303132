"""Workers and their hosts."""

from sqlalchemy import BigInteger, Boolean, Column, Double

from ..columns import Json, Serial, Words
from .declaring import key, parent, required, table

grace = table(
    "grace",
    key("id", BigInteger),  # There is one row.
    required("until", Double),
)

workers = table(
    "workers",
    key("id"),
    required("name", Words, unique=True),
    parent("token_id", "tokens.id"),
    required("incarnation", Words),
    required("host", Words),
    required("address", Words),
    required("slots", BigInteger),
    required("gpus", Json),
    required("checkpoint_root", Words),
    required("version", Words),
    Column("only_run", Words),
    required("draining", Boolean, default=False),
    required("leaving", Boolean, default=False),
    required("last_heartbeat", Double),
    Column("withheld", Json),
)

faults = table(
    "faults",
    key("id", Serial),
    required("host", Words, index=True),
    required("time", Double),
)

quarantines = table(
    "quarantines",
    key("host"),
    required("reason", Words),
    required("created_at", Double),
)

# Its key is what keeps a slot to one attempt.
slot_claims = table(
    "slot_claims",
    parent("worker_id", "workers.id", primary_key=True),
    key("slot", BigInteger),
    parent("placement_id", "placements.id", BigInteger, index=True),
)

prunes = table(
    "prunes",
    key("id", Serial),
    parent("worker_id", "workers.id", index=True),
    required("path", Words),
)
