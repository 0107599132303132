"""What the batch step decides, with Slurm's commands and the workers played by the test."""

import signal
import sys
from types import SimpleNamespace

import pytest

from stagewatch import ServerUnreachable
from stagewatch.slurm import controller
from stagewatch.slurm.batch import Batch


class Server:
    """`Run.attempt` is 1 both before and during the first attempt."""

    url = "http://127.0.0.1:8470"

    def __init__(self, *attempt_counts, away=False):
        self.counts, self.away, self.cancelled = list(attempt_counts), away, False

    def run(self, _):
        if self.away:
            raise ServerUnreachable("away")
        return SimpleNamespace(state="queued", attempt=1)

    def attempts(self, run):
        return [self.run(run)] * self.counts.pop(0)

    def request(self, *_):
        return {"items": []}

    def cancel(self, _):
        self.cancelled = True


@pytest.fixture
def commands(monkeypatch):
    called, handler = [], signal.getsignal(signal.SIGTERM)
    job = controller.SlurmJob(True, 0, False, 3600, "main")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "")
    monkeypatch.setenv("SLURM_SUBMIT_HOST", "another-host")
    monkeypatch.setattr(controller, "read_job", lambda _: job)
    monkeypatch.setattr(controller, "call", lambda *command: called.append(command) or "")
    monkeypatch.setattr(Batch, "_srun", lambda _: [sys.executable, "-Sc", "raise SystemExit(1)"])
    yield called
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("attempts", "requeued"), [((0, 1), True), ((0, 0), False), ((3, 3), False)]
)
def test_workers_that_die_are_requeued_only_if_they_had_started_an_attempt(
    commands, attempts, requeued
):
    server = Server(*attempts)
    Batch(server, "run", 1, 300, "").run()
    assert (("scontrol", "requeue", "7") in commands) == requeued
    assert server.cancelled != requeued


def test_a_job_holds_no_nodes_for_a_server_on_another_hosts_loopback(commands):
    with pytest.raises(ServerUnreachable, match=r"--host 0\.0\.0\.0"):
        Batch(Server(away=True), "run", 1, 300, "").run()
