"""The declared schema. Times are seconds since the epoch, by the database's clock."""

from .declaring import metadata
from .fleet import faults, grace, prunes, quarantines, slot_claims, workers
from .history import events, log_chunks, metric_chunks, reports, series
from .people import code, documents, outbox, sessions, tokens, usage, webhooks
from .scheduling import (
    attempts,
    captures,
    checkpoints,
    inquiries,
    node_evidence,
    node_profiles,
    periods,
    placements,
    preemptions,
    run_tags,
    runs,
)
