"""MLflow's tracking server on SQLite: on loopback, without telemetry, in its own environment."""

import os
import signal
import subprocess
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.waiting import free_port, wait_for

from .measuring import loss

REQUIREMENT = "mlflow==3.18.*"
ENVIRONMENT = Path(".tools/mlflow").absolute()
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # Its job runners are no part of tracking, and would take CPU from it.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class MlflowRun:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        created = http.post("/api/2.0/mlflow/runs/create", json={"experiment_id": "0"})
        self._id = created.raise_for_status().json()["run"]["info"]["run_id"]

    def log(self, steps: range) -> None:
        now = int(time.time() * 1000)
        points = [{"key": "loss", "value": loss(s), "timestamp": now, "step": s} for s in steps]
        body = {"run_id": self._id, "metrics": points}
        self._http.post("/api/2.0/mlflow/runs/log-batch", json=body).raise_for_status()

    def chart(self, points: int) -> list[float]:
        """What its own web pages ask for."""
        query = {"run_ids": self._id, "metric_key": "loss", "max_results": str(points)}
        route = "/ajax-api/2.0/mlflow/metrics/get-history-bulk-interval"
        answer = self._http.get(route, params=query).raise_for_status()
        return [point["value"] for point in answer.json()["metrics"]]


@contextmanager
def mlflow_server() -> Iterator[httpx.Client]:
    program = ENVIRONMENT / "bin/mlflow"
    if not program.exists():
        venv.create(ENVIRONMENT, with_pip=True)
        subprocess.run([ENVIRONMENT / "bin/pip", "install", "--quiet", REQUIREMENT], check=True)
    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "log"), "wb") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
        subprocess.Popen(
            [program, "server", *options, f"--backend-store-uri=sqlite:///{folder}/mlflow.db"],
            cwd=folder,
            env=os.environ | QUIET,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):

        def answers() -> bool:
            assert server.poll() is None, Path(log.name).read_text()
            with suppress(httpx.TransportError):
                return http.get("/health").is_success
            return False

        try:
            wait_for(answers, "MLflow")
            yield http
        finally:
            os.killpg(server.pid, signal.SIGKILL)
