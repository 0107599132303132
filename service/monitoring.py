"""Prometheus metrics. Those of runs and workers come from the database, so all servers agree."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import get_args

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stagewatch.loss_names import loss_name
from stagewatch.protocol.views import ON_SLOTS, RunState

from .context import Service
from .fleet import quarantine, workers
from .runs import goodput, lookup
from .store.database import Row, Tx
from .store.tables import outbox, reports, runs

WORKER_STATES = ("ready", "draining", "quarantined", "offline")
_RUN_GAUGES = {
    "step": "The last step",
    "attempt": "The number of the attempt",
    "stalled": "1 while it is stalled",
    "loss": "The latest loss",
    "tokens_per_second": "Throughput",
}


class Monitor(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.request_seconds = Histogram(
            "stagewatch_request_seconds",
            "Time until this server began its answer",
            ["route", "status"],
            registry=self._registry,
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        with self._service.db.read() as tx:
            yield from _of_runs(tx)
            yield from _of_active_runs(tx)
            yield from _of_fleet(tx, self._service)


class TimedRequests:
    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._seconds = monitor.request_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timing(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")
                self._seconds.labels(route, message["status"]).observe(
                    time.perf_counter() - started
                )
            await send(message)

        await self._app(scope, receive, timing)


def _gauge(name: str, meaning: str, labels: str, values: dict[tuple[str, ...], float]) -> Metric:
    gauge = GaugeMetricFamily(f"stagewatch_{name}", meaning, labels=labels.split())
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge


def _of_runs(tx: Tx) -> Iterator[Metric]:
    counts = lookup.counts(tx)
    yield _gauge("runs", "Runs", "state", {(s,): counts.get(s, 0) for s in get_args(RunState)})
    by = (reports.c.status, reports.c.cause)
    found = tx.all(sa.select(*by, sa.func.count()).where(reports.c.kind.is_(None)).group_by(*by))
    yield _gauge("reports", "Stored reports", "status cause", {(s, c): n for s, c, n in found})
    pending = tx.scalar(sa.select(sa.func.count()).select_from(outbox))
    yield _gauge("webhook_messages_pending", "Messages not yet delivered", "", {(): pending})


def _of_active_runs(tx: Tx) -> Iterator[Metric]:
    rows = tx.all(runs.select().where(runs.c.state.in_(ON_SLOTS)))
    active: dict[tuple[str, ...], Row] = {(run.id, run.name): run for run in rows}
    for name, meaning in _RUN_GAUGES.items():
        known = {key: _figures(run).get(name) for key, run in active.items()}
        values = {key: value for key, value in known.items() if value is not None}
        yield _gauge(f"run_{name}", f"{meaning}, of an active run", "run name", values)
    seconds = {
        (*key, part): spent
        for key, run in active.items()
        for part, spent in goodput.totals(run, tx.now).items()
    }
    yield _gauge("run_seconds", "Where an active run's time went", "run name part", seconds)


def _figures(run: Row) -> dict[str, float]:
    return {
        **run.latest,
        "loss": run.latest.get(loss_name(run.latest)),
        "step": run.step,
        "attempt": run.attempts,
        "stalled": run.state == "stalled",
    }


def _of_fleet(tx: Tx, service: Service) -> Iterator[Metric]:
    fleet = workers.listed(tx, service.settings)
    # A worker of one run leaves when that run does, which is no loss.
    meant_to_stay = [w for w in fleet if w.state != "offline" or w.runs or not w.only_run]
    states = Counter[str](worker.state for worker in meant_to_stay)
    yield _gauge(
        "workers", "Workers", "state", {(state,): states[state] for state in WORKER_STATES}
    )
    free = sum(worker.free_slots for worker in fleet if worker.state == "ready")
    busy = sum(worker.slots - worker.free_slots for worker in fleet)
    yield _gauge("slots", "Slots", "state", {("free",): free, ("busy",): busy})
    yield _gauge("quarantined_hosts", "Hosts in quarantine", "", {(): len(quarantine.listed(tx))})
