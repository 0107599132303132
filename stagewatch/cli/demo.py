"""`stagewatch demo`: the whole story on this machine, with no downloads."""

import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import typer
from rich.console import Console

from stagewatch.client import Client
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Run

from . import display
from .exits import ExitCode
from .follow import show_progress
from .local import LocalCluster, local_cluster
from .up import serve_until_interrupted

STAGES = 4
STEPS = 120
FREEZE_AFTER_STEP = 50
KILL_AFTER = 8


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the dashboard up afterwards, until Ctrl-C.")
    ] = False,
) -> None:
    """Train a small GPT on four pipeline stages, freeze a rank, and watch the run recover.

    It runs on the CPU, in a temporary folder, and leaves nothing behind.
    """
    if find_spec("torch") is None or find_spec("deepspeed") is None:
        raise StagewatchError(
            "the demo needs torch and DeepSpeed: install Stagewatch with its `train` extra"
        )
    console = display.terminal()
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="stagewatch-demo-") as name:
        folder = Path(name)
        _heading(console, "Starting a server and a worker")
        with _cluster(folder, console) as cluster:
            client = cluster.client
            link = client.login_link()
            console.print(f"Dashboard (this link logs you in once): {link}", soft_wrap=True)
            _heading(console, f"Submitting a {STAGES}-stage GPT with a length curriculum over HTTP")
            saboteur = Saboteur(client, console)
            run = show_progress(client, client.submit(_spec(folder)), console, saboteur.watch)
            told = _conclude(client, run, saboteur.frozen, console)
            console.print(f"That took {time.monotonic() - started:.0f} s.")
            if keep:
                console.print("The dashboard stays up until Ctrl-C.")
                serve_until_interrupted(cluster)
    raise typer.Exit(ExitCode.OK if told else ExitCode.FAILED)


def _spec(folder: Path) -> dict[str, Any]:
    corpus = folder / "python-manual.txt"
    corpus.write_text("\n".join(topics.values()), encoding="utf-8")
    return {
        "name": "demo",
        "trainer": {
            "model": {"family": "gpt2", "layers": 4, "hidden": 64, "heads": 4, "seq_len": 64},
            "data": {"path": str(corpus), "tokenizer": "bytes"},
            "parallel": {"pipeline": STAGES, "schedule": "1f1b"},
            "batch": {"micro": 4, "global": 16},
            "optimizer": {"lr": 3e-3, "warmup": 5, "decay": "cosine", "min_lr": 3e-4},
            "curriculum": {"type": "linear", "start": 8, "end": 64, "steps": 80},
            "validation": {"every": 20},
            "stop": {"steps": STEPS},
            "checkpoint": {"every": 20},
        },
        "watchdog": {"kill_after": KILL_AFTER},
    }


@contextmanager
def _cluster(folder: Path, console: Console) -> Iterator[LocalCluster]:
    """A cluster that shares nothing with the user's own, and whose output shows only on failure."""
    environment = {key: value for key, value in os.environ.items() if "STAGEWATCH_" not in key}
    environment |= {"STAGEWATCH_HOME": str(folder / "home"), "CUDA_VISIBLE_DEVICES": ""}
    with open(folder / "output.log", "w+b") as log:
        try:
            with local_cluster(environment, port=0, slots=STAGES, log=log) as cluster:
                yield cluster
        except StagewatchError:
            log.seek(0)
            console.print(log.read().decode(errors="replace"))
            raise


class Saboteur:
    """Stops one rank from outside, as a failing node would, and tells Stagewatch nothing."""

    def __init__(self, client: Client, console: Console) -> None:
        self._client = client
        self._console = console
        self.frozen: int | None = None

    def watch(self, run: Run) -> None:
        if self.frozen is not None or run.step < FREEZE_AFTER_STEP or run.state != "running":
            return
        victim = random.choice(self._client.ranks(run))
        if victim.pid is None or not self._client.checkpoints(run):
            return
        os.kill(victim.pid, signal.SIGSTOP)
        self.frozen = victim.rank
        _heading(self._console, f"Freezing rank {victim.rank} with `kill -STOP {victim.pid}`")
        self._console.print(
            f"The job hangs in silence. Stagewatch gives it {KILL_AFTER} s here (600 s by default)."
        )


def _conclude(client: Client, run: Run, frozen: int | None, console: Console) -> bool:
    """Say what happened, and return whether it was what should have."""
    _heading(console, "Result")
    if run.state != "succeeded":
        for line in client.logs(run, tail=40):
            console.print(line.text, soft_wrap=True)
        return False
    confirmed = [report for report in client.reports(run) if report.status == "confirmed"]
    blamed = [culprit.rank for report in confirmed for culprit in report.culprits]
    if blamed != [frozen]:
        console.print(f"Rank {frozen} was frozen, but the reports name {blamed}.", style="red")
        return False
    loss = client.metrics(run, "loss")["loss"]
    console.print(
        f"Stagewatch named rank {frozen} and resumed the run from its checkpoint at step "
        f"{client.attempts(run)[-1].first_step}.\n"
        f"The loss fell from {loss.values[0]:.2f} to {loss.values[-1]:.2f} "
        f"in {len(loss.steps)} steps."
    )
    return loss.values[-1] < loss.values[0]


def _heading(console: Console, text: str) -> None:
    console.print(f"\n==> {text}", style="bold")
