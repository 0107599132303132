"""How long the dashboard's pages take to show their content in Chromium.

    python -m benchmarks.dashboard [--steps N] [--runs N]

Each time runs from the start of the navigation to the first frame that has the content. A first
visit has a new browser profile and nothing cached.
"""

import argparse
import math
import random
import statistics
import tempfile
from contextlib import closing

from playwright.sync_api import Browser, Page
from rich.console import Console
from rich.table import Table

from stagewatch.service.store import tables
from stagewatch.service.store.database import Database, new_id
from tests.service.dashboard.chromium import chromium
from tests.service.dashboard.pretend import PATIENT_SERVER, PretendRun, trainer_spec
from tests.support.cluster import Cluster

BATCH = 50_000
STOPWATCH = """
window.shown = new Promise((resolve) => {
  const watcher = new MutationObserver(() => {
    if (!document.querySelector(%r)) return;
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  });
  watcher.observe(document, {childList: true, subtree: true});
});
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--visits", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, **PATIENT_SERVER) as cluster,
        chromium("chromium") as browser,
    ):
        cases = prepare(cluster, options.steps, options.runs)
        table = Table("Page", "First visit: median", "slowest", "Later visit: median")
        for name, address, content in cases:
            visits = [visit(browser, cluster, address, content) for _ in range(options.visits)]
            first, later = zip(*visits, strict=True)
            seconds = (statistics.median(first), max(first), statistics.median(later))
            table.add_row(name, *(f"{value:.2f} s" for value in seconds))
        Console(width=110).print(table, f"Chromium {browser.version}")


def prepare(cluster: Cluster, steps: int, runs: int) -> list[tuple[str, str, str]]:
    """Each case's name, address, and the selector of the content that it waits for."""
    add_finished_runs(cluster, runs)
    long = PretendRun(cluster.client, trainer_spec("long", steps=steps))
    noise = random.Random(1)
    metrics = {
        "loss": lambda step: 2 + 8 / math.sqrt(step) + noise.gauss(0, 0.05),
        "grad_norm": lambda step: noise.lognormvariate(0, 0.2),
        "tokens": lambda step: step * 2.0**20,
    }
    for first in range(1, steps + 1, BATCH):
        long.train(range(first, min(first + BATCH, steps + 1)), metrics)
    wide = PretendRun(cluster.client, trainer_spec("wide", pipeline=32, data=128))
    curve = "[data-metric=loss] .curve"
    return [
        (f"First chart of {steps:,} steps", long.path, curve),
        ("The same by tokens", f"{long.path}?x=tokens", curve),
        ("The same, zoomed to 500 steps", f"{long.path}?from=1000&to=1500", curve),
        (f"List of {runs:,} runs", "/", "tbody tr"),
        ("The same, searched", "/?search=run-7", "tbody tr"),
        ("Grid of 4,096 ranks", wide.path, "button.rank"),
    ]


def add_finished_runs(cluster: Cluster, count: int) -> None:
    """Copies of one run's row, which is many times quicker than a request for each."""
    first = cluster.client.cancel(cluster.client.submit(trainer_spec("run-0")))
    with closing(Database(f"sqlite:///{cluster.home}/stagewatch.db")) as db, db.write() as tx:
        row = tx.get(tables.runs, first.id)._asdict()
        del row["number"]
        copies = [row | {"id": new_id(), "name": f"run-{n}"} for n in range(1, count)]
        tx.execute(tables.runs.insert(), [copy | {"idempotency_key": None} for copy in copies])


def visit(browser: Browser, cluster: Cluster, address: str, content: str) -> tuple[float, float]:
    """The seconds of a first visit and of the next."""
    with browser.new_context(base_url=cluster.url, viewport={"width": 1440, "height": 900}) as own:
        own.request.get(cluster.client.login_link())
        own.add_init_script(STOPWATCH % content)
        page = own.new_page()
        return seconds_to_show(page, address), seconds_to_show(page, address)


def seconds_to_show(page: Page, address: str) -> float:
    page.goto("about:blank")
    page.goto(address, wait_until="commit")
    return float(page.evaluate("window.shown")) / 1000


if __name__ == "__main__":
    main()
