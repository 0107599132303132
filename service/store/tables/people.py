"""Who may do what, what they have stored, and where they are notified."""

from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, true

from ..columns import Json, Serial, Words
from .declaring import key, parent, required, table

tokens = table(
    "tokens",
    key("id"),
    required("name", Words),
    required("role", Words),
    required("digest", Words, unique=True),
    required("created_at", Double),
    Column("revoked_at", Double),
    Column("team", Words),
    Column("max_priority", BigInteger),
    Column("max_slots", BigInteger),
)

sessions = table(
    "sessions",
    key("digest"),
    parent("token_id", "tokens.id"),
    required("kind", Words),  # link or cookie
    required("expires_at", Double),
)

documents = table(
    "documents",
    key("kind"),  # config or curriculum
    key("name"),
    key("version", BigInteger),
    required("owner", Words),
    required("created_at", Double),
    required("spec", Json),
    Column("text", Words),  # As it was sent, with its comments.
    Column("idempotency_key", Words),
)

code = table(
    "code",
    key("sha256"),
    required("uploaded_at", Double),
    required("archive", LargeBinary),
)

# A run's seconds on so many slots in one day, and their goodput. It outlives the run's row.
usage = table(
    "usage",
    key("id", Serial),
    required("run_id", Words, index=True),
    required("owner", Words),
    required("day", BigInteger),  # Since the epoch.
    required("slots", BigInteger),
    *(
        required(name, Double, default=0)
        for name in ("seconds", "training", "stalled", "restarting", "redone")
    ),
)

webhooks = table(
    "webhooks",
    key("id"),
    required("url", Words),
    required("format", Words),
    required("secret", Words),
    required("events", Json),
    required("created_by", Words),
    required("scope", Words, server_default="all"),
    Column("team", Words),  # That of its maker.
    required("by_admin", Boolean, server_default=true()),
    required("created_at", Double),
)

outbox = table(
    "outbox",
    key("id"),
    parent("webhook_id", "webhooks.id", index=True),
    required("payload", Json),
    required("tries", BigInteger, default=0),
    required("due_at", Double, index=True),
    Column("last_error", Words),
)
