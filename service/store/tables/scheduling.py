"""Runs, their attempts, and what the service needs to steer them."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    LargeBinary,
    UniqueConstraint,
    false,
    text,
)

from ..columns import Json, Serial, Words
from .declaring import key, parent, required, table

runs = table(
    "runs",
    key("number", Serial),
    required("id", Words, unique=True),
    required("name", Words, index=True),
    required("owner", Words),
    Column("team", Words),
    required("state", Words),
    required("created_at", Double),
    Column("finished_at", Double),
    # What the scheduler reads
    required("priority", BigInteger),
    required("preemptible", Boolean, server_default=false()),
    Column("promised", Json),  # The workers on which runs were preempted for it.
    required("dedicated", Boolean),
    required("ranks", BigInteger),
    required("node_multiple", BigInteger),  # Each node's ranks are a multiple of this.
    Column("nodes", BigInteger),  # Null where any number will do.
    Column("home_worker", Words),  # One that is known to see the checkpoints.
    required("not_before", Double, default=0),
    Column("waiting", Words),
    Column("queued_at", Double, index=True),  # Until it leaves the queue, or its wait is told.
    # Progress
    required("attempts", BigInteger, default=0),
    required("failures", BigInteger, default=0),  # Since the last new checkpoint.
    required("step", BigInteger, default=0),
    Column("total_steps", BigInteger),
    Column("step_time", Double),
    Column("step_seconds", Double),
    Column("spike_step", BigInteger),
    Column("stalled_since", Double),  # Of the newest stall.
    Column("stall_ends_at", Double),
    required("log_lines", BigInteger, default=0),
    required("log_bytes", BigInteger, default=0),
    Column("spending", Words),  # The part of the goodput that is growing.
    Column("spending_since", Double),
    required("goodput", Json, default={}),
    required("latest", Json, default={}),
    required("recent_losses", Json, default=[]),
    Column("reason", Words),
    # What it runs
    Column("idempotency_key", Words),
    Column("request_digest", Words),
    Column("run_dir", Words),
    Column("init_path", Words, index=True),  # Another run's checkpoint.
    Column("script_state", Words),  # A script's checkpoint folder, once it has used it.
    Column("code", Words, index=True),
    Column("command", Words),  # Only an external run has one.
    required("spec", Json),  # Resolved.
    Column("config", Json),  # The name and version of the stored one that it was made from.
    Column("curriculum", Json),
    UniqueConstraint("owner", "idempotency_key"),
    Index(None, "state", "not_before", "waiting"),
)

# The `tags` of each run's spec, to find it by.
run_tags = table(
    "run_tags",
    parent("run_id", "runs.id", primary_key=True),
    Column("tag", Words, primary_key=True, index=True),
)

attempts = table(
    "attempts",
    key("id"),
    parent("run_id", "runs.id"),
    required("number", BigInteger),
    required("started_at", Double),
    Column("ended_at", Double),
    required("master_address", Words),
    Column("master_port", BigInteger),
    required("resume_from", Json),
    required("weights_only", Boolean),
    Column("first_step", BigInteger),
    Column("last_step", BigInteger),
    required("want", Words, default="run"),
    required("heeds_stop", Boolean, server_default=false()),  # It is known to save if asked.
    Column("stop_deadline", Double),
    Column("stop", Json),  # Why it was told to stop.
    Column("stall_id", Words),  # The id of the present stall's report.
    required("next_capture_at", Double, default=0),
    required("captures", BigInteger, default=0),
    Column("profile_order", Json),  # The profile that its nodes are taking.
    Column("result", Words),
    Column("reason", Words),
    Column("signature", Json),  # What a repeat of its failure would share with it.
    UniqueConstraint("run_id", "number"),
    Index(
        "one_live_attempt_per_run",
        "run_id",
        unique=True,
        sqlite_where=text("ended_at IS NULL"),
        postgresql_where=text("ended_at IS NULL"),
    ),
)

# One node's part in an attempt. It outlives its worker's row.
placements = table(
    "placements",
    key("id", Serial),
    parent("attempt_id", "attempts.id"),
    required("node_rank", BigInteger),
    required("worker_id", Words),
    required("worker_name", Words),
    required("host", Words),
    required("slots", Json),
    required("released", Boolean, default=False),  # Its processes are known to be gone.
    required("lost", Boolean, default=False),  # The attempt no longer waits for it.
    required("interrupted", Boolean, default=False),  # Its agent died.
    required("next_record", BigInteger, default=0),
    Column("owed_capture", BigInteger),
    Column("pulse_at", Double),  # Null until the worker has its lease.
    Column("stalled_seconds", Double),
    Column("pace", Double),
    required("ranks", Json, default=[]),
    Column("outcome", Json),
    Column("ended", Json),
    UniqueConstraint("attempt_id", "node_rank"),
    Index(None, "worker_id", "released"),
)

# That a run was asked to make room for another, whether or not it then could.
preemptions = table(
    "preemptions",
    parent("run_id", "runs.id", primary_key=True),
    parent("waiter_id", "runs.id", primary_key=True, index=True),
    required("attempt_id", Words),
    required("time", Double),
)

checkpoints = table(
    "checkpoints",
    key("id", Serial),
    parent("run_id", "runs.id", index=True),
    required("attempt", BigInteger),
    required("step", BigInteger),
    required("path", Words),
    required("samples", BigInteger),
    required("tokens", BigInteger),
    required("size", BigInteger),
    required("pinned", Boolean, default=False),
    required("damaged", Boolean, default=False),
    required("created_at", Double),
)

# Which of a trainer's settings held from which step.
periods = table(
    "periods",
    parent("run_id", "runs.id", primary_key=True),
    key("after_step", BigInteger),
    required("period", Json),
)

# The capture that an attempt's nodes are answering.
captures = table(
    "captures",
    parent("attempt_id", "attempts.id", primary_key=True),
    required("number", BigInteger),
    required("trigger", Words),
    required("report_id", Words),
    Column("stalled_seconds", Double),
    required("ordered_at", Double),
    required("claimed_until", Double, default=0),
)

node_evidence = table(
    "node_evidence",
    parent("attempt_id", "captures.attempt_id", primary_key=True),
    key("node_rank", BigInteger),
    required("evidence", LargeBinary),  # JSON, through zlib.
)

# What is known of a live attempt's speed.
inquiries = table(
    "inquiries",
    parent("attempt_id", "attempts.id", primary_key=True),
    required("schedule", Json),
    required("ordered_at", Double),
    required("deadline", Double),
    required("ended_at", Double),  # Of the last profile.
    required("claimed_until", Double),
    Column("kept", LargeBinary),  # JSON, through zlib.
)

node_profiles = table(
    "node_profiles",
    parent("placement_id", "placements.id", BigInteger, primary_key=True),
    required("profile", LargeBinary),  # JSON, through zlib.
)
