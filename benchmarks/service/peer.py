"""Ingest and charts beside MLflow: one client, one server process each, in alternating rounds."""

from collections.abc import Callable
from functools import partial

from rich.table import Table

from tests.service.dashboard.pretend import PATIENT_SERVER, PretendRun, trainer_spec

from .measuring import SPIKE, fresh_server, loss, seconds
from .mlflow_server import MlflowRun, mlflow_server

OUR_STEPS, THEIR_STEPS = 1_000_000, 50_000
BATCH = 1000
"""The most that MLflow takes in a request."""
BACKLOG_BATCH = 10_000
"""About what a worker with a backlog sends in one."""
ROUNDS = 10
CHART_POINTS = 1000


def measure() -> Table:
    with fresh_server(**PATIENT_SERVER) as cluster, mlflow_server() as http:
        run = PretendRun(cluster.client, trainer_spec("long", steps=OUR_STEPS))
        backlog = PretendRun(cluster.client, trainer_spec("backlog", steps=OUR_STEPS))
        peer = MlflowRun(http)
        ours = in_bulk = theirs = 0.0
        for part in range(ROUNDS):
            ours += _ingest(partial(run.train, metrics={"loss": loss}), OUR_STEPS, part)
            send = partial(backlog.train, metrics={"loss": loss})
            in_bulk += _ingest(send, OUR_STEPS, part, BACKLOG_BATCH)
            theirs += _ingest(peer.log, THEIR_STEPS, part)
        our_rates = {BATCH: OUR_STEPS / ours, BACKLOG_BATCH: OUR_STEPS / in_bulk}
        their_rate = THEIR_STEPS / theirs

        def chart() -> list[float]:
            return cluster.client.metrics(run.id, "loss", max_points=CHART_POINTS)["loss"].values

        charts = chart, partial(peer.chart, CHART_POINTS)
        spikes = ["yes" if SPIKE in draw() else "no" for draw in charts]
        ours, theirs = (seconds(draw, repeats=9) for draw in charts)
        table = Table("", "Stagewatch", f"MLflow {http.get('/version').text}", "Ratio")
    table.add_row("Steps in the series", f"{OUR_STEPS:,}", f"{THEIR_STEPS:,}")
    for batch, rate in our_rates.items():
        figures = f"{rate:,.0f}", f"{their_rate:,.0f}", f"{rate / their_rate:.1f}"
        table.add_row(f"Points/s, {batch:,} in each of our requests", *figures)
    table.add_row("Chart, ms", f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}")
    table.add_row("A one-step spike shows", *spikes)
    return table


def _ingest(send: Callable[[range], None], steps: int, part: int, batch: int = BATCH) -> float:
    """The seconds that one round's share of the steps takes."""
    share = steps // ROUNDS
    starts = range(1 + part * share, 1 + (part + 1) * share, batch)
    return seconds(lambda: [send(range(first, first + batch)) for first in starts])
