"""Ingest and charts beside MLflow: one server process each, in alternating rounds."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rich.table import Table

from tests.service.dashboard.pretend import PATIENT_SERVER, PretendRun, trainer_spec

from .measuring import SPIKE, fresh_server, loss, seconds
from .mlflow_server import MlflowRun, mlflow_server

Send = Callable[[range], None]

OUR_STEPS, THEIR_STEPS = 1_000_000, 50_000
BATCH = 1000
"""The most that MLflow takes in a request."""
BACKLOG_BATCH = 10_000
"""About what a worker with a backlog sends in one."""
CLIENTS = 5
ROUNDS = 10
CHART_POINTS = 1000


def measure() -> Table:
    with fresh_server(**PATIENT_SERVER) as cluster, mlflow_server() as http:
        spec = trainer_spec("long", steps=OUR_STEPS)
        run, *runs = (PretendRun(cluster.client, spec) for _ in range(2 + CLIENTS))
        peer, *peers = (MlflowRun(http) for _ in range(1 + CLIENTS))
        alone, backlog, *several = (partial(r.train, metrics={"loss": loss}) for r in (run, *runs))
        spent = Counter[str]()
        for part in range(ROUNDS):
            spent["alone"] += _ingest([alone], OUR_STEPS, part)
            spent["peer alone"] += _ingest([peer.log], THEIR_STEPS, part)
            spent["several"] += _ingest(several, OUR_STEPS, part)
            spent["peer several"] += _ingest([each.log for each in peers], THEIR_STEPS, part)
            spent["backlog"] += _ingest([backlog], OUR_STEPS, part, BACKLOG_BATCH)

        def chart() -> list[float]:
            return cluster.client.metrics(run.id, "loss", max_points=CHART_POINTS)["loss"].values

        charts = chart, partial(peer.chart, CHART_POINTS)
        spikes = ["yes" if SPIKE in draw() else "no" for draw in charts]
        ours, theirs = (seconds(draw, repeats=9) for draw in charts)
        table = Table("", "Stagewatch", f"MLflow {http.get('/version').text}", "Ratio")
    table.add_row("Steps in the series", f"{OUR_STEPS:,}", f"{THEIR_STEPS:,}")
    for label, own, other in (
        ("one client, each side's largest requests", "backlog", "peer alone"),
        (f"one client, {BATCH:,} in a request", "alone", "peer alone"),
        (f"{CLIENTS} clients, {BATCH:,} in a request", "several", "peer several"),
    ):
        rates = OUR_STEPS / spent[own], THEIR_STEPS / spent[other]
        figures = (f"{rate:,.0f}" for rate in rates)
        table.add_row(f"Points/s: {label}", *figures, f"{rates[0] / rates[1]:.1f}")
    table.add_row("Chart, ms", f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}")
    table.add_row("A one-step spike shows", *spikes)
    return table


def _ingest(clients: Sequence[Send], steps: int, part: int, batch: int = BATCH) -> float:
    """The seconds that one round takes. The clients share the steps, each in a run of its own."""
    share = steps // ROUNDS // len(clients)
    starts = range(1 + part * share, 1 + (part + 1) * share, batch)

    def feed(send: Send) -> None:
        for first in starts:
            send(range(first, first + batch))

    with ThreadPoolExecutor(len(clients)) as threads:
        return seconds(lambda: list(threads.map(feed, clients)))
