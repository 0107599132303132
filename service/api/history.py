"""What a run has recorded."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

import anyio
from fastapi import Header, Query
from fastapi.concurrency import run_in_threadpool
from sse_starlette import EventSourceResponse

from stagewatch.config.periods import Period
from stagewatch.protocol import views
from stagewatch.protocol.views import Page

from .. import events, reports, tokens
from ..errors import NotFound
from ..runs import checkpoints, curves, lookup, periods
from ..runs.feed import Feed
from ..store import logs
from ..store.database import view_of
from .auth import CAN_READ, Reader, TheService
from .parameters import LARGEST, Cursor, Limit, MaybeWhole, Names, Search, Whole, page_of
from .reports import Age, page_of_reports
from .routing import guarded_router

MAX_PAGE = 10_000
STREAM_POLL_SECONDS = 0.5

router = guarded_router("/v1/runs/{run}", "history", CAN_READ)


@router.get("/metrics")
def get_metrics(
    service: TheService,
    run: str,
    name: Names,
    max_points: Annotated[int, Query(ge=2, le=LARGEST)] = 1000,
    first_step: Whole = 0,
    last_step: Whole = LARGEST,
    x: Literal["step", "time", "tokens"] = "step",
    means: bool = False,
) -> views.RunMetrics:
    with service.db.read() as tx:
        run_id = lookup.find(tx, run).id
        steps = first_step, last_step
        return curves.chart(tx, run_id, name, steps, max_points, x == "tokens", means)


@router.get("/metrics/names")
def list_metric_names(service: TheService, run: str) -> Page[views.MetricName]:
    with service.db.read() as tx:
        return Page(items=curves.names(tx, lookup.find(tx, run).id))


@router.get("/metrics/export")
def export_metrics(
    service: TheService, run: str, name: Names, cursor: Cursor = None, limit: Limit = MAX_PAGE
) -> views.MetricsPage:
    with service.db.read() as tx:
        return curves.export(tx, lookup.find(tx, run).id, name, cursor or 0, limit)


@router.get("/logs")
def list_log_lines(
    service: TheService,
    run: str,
    rank: MaybeWhole = None,
    attempt: MaybeWhole = None,
    search: Search = "",
    tail: MaybeWhole = None,
    after: Whole = 0,
    before: Whole = LARGEST,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Page[views.LogLine]:
    query = logs.LogQuery(rank, attempt, search, max(after, cursor or 0), before)
    limit = min(limit, MAX_PAGE)
    with service.db.read() as tx:
        run_id = lookup.find(tx, run).id
        if tail is not None and cursor is None:
            if tail <= MAX_PAGE:
                return Page(items=logs.read(tx, run_id, query, tail, tail=True))
            query = replace(query, after=logs.before_tail(tx, run_id, query, tail))
        lines = logs.read(tx, run_id, query, limit + 1)
    return Page(items=lines[:limit], next=str(lines[limit - 1].id) if len(lines) > limit else None)


@router.get("/events")
def list_events(
    service: TheService,
    run: str,
    kind: Names,
    after: Whole = 0,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Page[views.Event]:
    limit = min(limit, MAX_PAGE)
    with service.db.read() as tx:
        found = events.read(tx, lookup.find(tx, run).id, max(after, cursor or 0), limit + 1, kind)
    return Page(items=found[:limit], next=str(found[limit - 1].id) if len(found) > limit else None)


@router.get("/attempts")
def list_attempts(
    service: TheService, run: str, cursor: Cursor = None, limit: Limit = 1000
) -> Page[views.Attempt]:
    with service.db.read() as tx:
        return page_of(lookup.attempts_of(tx, lookup.find(tx, run).id), cursor, limit)


@router.get("/checkpoints")
def list_checkpoints(
    service: TheService, run: str, cursor: Cursor = None, limit: Limit = 1000
) -> Page[views.Checkpoint]:
    with service.db.read() as tx:
        saved = checkpoints.of_run(tx, lookup.find(tx, run).id)
    return page_of([view_of(views.Checkpoint, row) for row in saved], cursor, limit)


@router.get("/settings")
def list_settings(
    service: TheService, run: str, cursor: Cursor = None, limit: Limit = 100
) -> Page[Period]:
    """Which of the trainer's settings held from which step."""
    with service.db.read() as tx:
        return page_of(periods.of_run(tx, lookup.find(tx, run)), cursor, limit)


@router.get("/ranks")
def list_ranks(
    service: TheService, run: str, cursor: Cursor = None, limit: Limit = 16_384
) -> Page[views.Rank]:
    with service.db.read() as tx:
        return page_of(lookup.ranks_of(tx, lookup.find(tx, run)), cursor, limit)


@router.get("/ranks/{rank}/stack")
def get_rank_stack(service: TheService, run: str, rank: int) -> views.RankStack:
    with service.db.read() as tx:
        return reports.rank_stack(tx, lookup.find(tx, run).id, rank)


@router.get("/reports")
def list_reports(
    service: TheService, run: str, order: Age = "oldest", cursor: Cursor = None, limit: Limit = 100
) -> Page[views.RunReport]:
    with service.db.read() as tx:
        return page_of_reports(tx, run, None, order, cursor, limit)


@router.get("/stream", response_class=EventSourceResponse)
def stream_run(
    service: TheService,
    caller: Reader,
    run: str,
    metrics: bool = True,
    logs: bool = False,
    after_event: Whole = 0,
    after_log: Whole = 0,
    after_step: MaybeWhole = None,
    last_event_id: Annotated[str | None, Header(pattern=r"^(-?[0-9]{1,16}:){3}[0-9]{1,9}$")] = None,
) -> EventSourceResponse:
    """Server-sent events: `run`, `event`, `metrics`, `log`, and at last `end`."""
    with service.db.read() as tx:
        run_id = lookup.find(tx, run).id
    step = -1 if after_step is None else after_step
    feed = Feed(run_id, metrics, logs, after_event, after_log, step)
    if last_event_id:
        feed.seek(last_event_id)

    def poll() -> list[dict[str, str]] | None:
        """None once the run is deleted or the token revoked."""
        with service.db.read() as tx, suppress(NotFound):
            if tokens.by_id(tx, caller.id):
                return [
                    {"event": kind, "data": content.model_dump_json(), "id": position}
                    for kind, content, position in feed.poll(tx)
                ]
        return None

    async def updates() -> AsyncIterator[dict[str, str]]:
        while (batch := await run_in_threadpool(poll)) is not None:
            for update in batch:
                yield update
                if update["event"] == "end":
                    return
            await anyio.sleep(0 if feed.behind else STREAM_POLL_SECONDS)

    return EventSourceResponse(updates())
