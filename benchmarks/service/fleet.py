"""Simulated workers of 8 ranks, each on a connection of its own, reporting every 5 s with jitter.

Every report is a heartbeat. The first node of each run also delivers five steps of ten metrics, and
their log lines.
"""

import json
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any

import psutil
from rich.table import Table

from tests.support.cluster import Cluster

from .measuring import fresh_server, loss, peak_megabytes

RANKS = 8
INTERVAL = 5.0
START_SECONDS = 25
"""All workers register, and all runs are scheduled and leased, within these."""
METRICS = ["loss", *(f"metric_{number}" for number in range(9))]


@dataclass
class Tally:
    milliseconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    errors: list[str] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)


class SimulatedWorker:
    def __init__(self, cluster: Cluster, name: str, tally: Tally) -> None:
        self._connection = HTTPConnection("127.0.0.1", cluster.port, timeout=60)
        self._token, self._name, self._tally = cluster.token, name, tally
        self._attempt: str | None = None
        self._node_rank = self._step = self._sent = 0

    def work(self, until: float) -> None:
        time.sleep(random.uniform(0, INTERVAL))
        registration = {"name": self._name, "incarnation": "only", "host": self._name}
        registration |= {"address": "127.0.0.1", "checkpoint_root": "/checkpoints", "version": "0"}
        path = f"/v1/workers/{self._post('/v1/workers', {**registration, 'slots': RANKS})['id']}"
        while (began := time.monotonic()) < until:
            self._beat(f"{path}/heartbeat")
            if self._attempt and self._node_rank == 0:
                self._deliver(f"{path}/records")
            time.sleep(max(0, began + INTERVAL * random.uniform(0.9, 1.1) - time.monotonic()))

    def _beat(self, path: str) -> None:
        state = {"state": "running", "step": self._step, "phase": "train", "waiting_share": 0.2}
        ranks = [
            {"rank": self._node_rank * RANKS + n, "pid": n, "seconds_since_progress": 0.1, **state}
            for n in range(RANKS)
        ]
        pulse = {"attempt_id": self._attempt, "master_port": 29500, "ranks": ranks}
        orders = self._post(
            path, {"incarnation": "only", "attempts": [pulse] * bool(self._attempt)}
        )
        for assignment in orders.get("assignments", []):
            if lease := assignment["lease"]:
                self._attempt, self._node_rank = assignment["attempt_id"], lease["node_rank"]

    def _deliver(self, path: str) -> None:
        steps = list(range(self._step + 1, self._step + 6))
        points = {"steps": steps, "times": [time.time()] * 5, "values": list(map(loss, steps))}
        lines = [f"step {step}  loss {loss(step):.4f}" for step in steps]
        records = [
            {"type": "points", "series": dict.fromkeys(METRICS, points)},
            {"type": "log", "rank": 0, "time": time.time(), "lines": lines},
        ]
        self._post(path, {"attempt_id": self._attempt, "first": self._sent, "records": records})
        self._step, self._sent = steps[-1], self._sent + len(records)

    def _post(self, path: str, body: object) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        began = time.perf_counter()
        self._connection.request("POST", path, json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        answer: dict[str, Any] = json.loads(response.read())
        route = path.rpartition("/")[2]
        row = route if began > self._tally.began + START_SECONDS else "any, during the start"
        self._tally.milliseconds[row].append((time.perf_counter() - began) * 1e3)
        if response.status != 200:
            self._tally.errors.append(f"{route}: {answer}")
        return answer


def measure(workers: int, nodes: int, seconds: float) -> Table:
    with fresh_server() as cluster:
        script = {"path": "/code/train.py", "nodes": nodes, "ranks_per_node": RANKS}
        for _ in range(workers // nodes):
            cluster.client.submit({"script": script})
        server = psutil.Process(cluster.server.pid)
        server.cpu_percent()
        tally, until = Tally(), time.monotonic() + START_SECONDS + seconds
        fleet = [SimulatedWorker(cluster, f"node-{n}", tally) for n in range(workers)]
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(lambda worker: worker.work(until), fleet))
        running = len(list(cluster.client.runs(states=["running"])))
        caption = (
            f"{running} of {workers // nodes} runs running; {len(tally.errors)} errors; the server "
            f"used {server.cpu_percent():.0f}% of a core and {peak_megabytes(cluster):.0f} MB"
        )
    table = Table("Route", "Requests", "p50, ms", "p99, ms", "Slowest, ms", caption=caption)
    for route, values in tally.milliseconds.items():
        cuts = statistics.quantiles(values, n=100, method="inclusive")
        figures = (len(values), cuts[49], cuts[98], max(values))
        table.add_row(route, *(f"{figure:,.0f}" for figure in figures))
    return table
