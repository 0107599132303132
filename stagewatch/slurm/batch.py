"""The batch step: starts the workers, and requeues the job or cancels the run when they go."""

import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress

from stagewatch.addresses import is_loopback, server_url
from stagewatch.client import Client
from stagewatch.errors import ServerUnreachable, StagewatchError
from stagewatch.protocol.views import RESTING_STATES, Run

from . import controller
from .controller import SlurmJob
from .missing_workers import START_SECONDS, MissingWorkers
from .submission import STAGEWATCH, quarantined_hosts

log = logging.getLogger(__name__)

LOOK_SECONDS = 5
LARGEST_SAVE_SHARE = 0.25
"""Of a short time limit, no more than this is set aside for the last save."""


class Batch:
    def __init__(
        self, client: Client, run_id: str, slots: int, save_seconds: int, exclude: str
    ) -> None:
        self._client = client
        self._on_loopback = is_loopback(server_url(client.url).host)
        self._run_id = run_id
        self._slots = slots
        self._job_id = os.environ["SLURM_JOB_ID"]
        self._nodes = controller.host_names(os.environ["SLURM_JOB_NODELIST"])
        self._excluded = controller.host_names(exclude)
        self._start = controller.read_job(self._job_id)
        self._usable = [
            node
            for node in controller.nodes_of(self._start.partition)
            if node.name not in self._excluded
        ]
        self._save_seconds = min(save_seconds, self._start.seconds_left * LARGEST_SAVE_SHARE)
        self._ends_at = time.monotonic() + self._start.seconds_left
        self._workers = MissingWorkers(client, run_id, self._nodes)
        self._terminated = False
        self._leaving = False

    def run(self) -> int:
        """Returns the job's exit status."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if not self._server_answers() or self._is_resting():
            return self._settle()
        workers = subprocess.Popen(self._srun())
        all_present = self._follow(workers)
        status = self._settle()
        if not all_present:
            workers.terminate()  # Nothing runs, and a worker that hangs would keep the nodes.
        workers.wait()
        return status

    def _server_answers(self) -> bool:
        """Raises where the address has never worked, which no requeue would fix."""
        elsewhere = self._on_loopback and not _is_submitting_host()
        deadline = time.monotonic() + (0 if elsewhere else START_SECONDS)
        while not self._workers.begin():
            if self._terminated or time.monotonic() >= deadline or self._time_is_short():
                if elsewhere or not (self._terminated or self._start.restarts):
                    raise self._out_of_reach()
                return False
            time.sleep(1)
        return True

    def _out_of_reach(self) -> ServerUnreachable:
        meaning = ", where that address means the node itself" if self._on_loopback else ""
        return ServerUnreachable(
            f"no server answers at {self._client.url} from {socket.gethostname()}{meaning}. "
            "Start the server with --host 0.0.0.0, set STAGEWATCH_URL to an address that the "
            f"nodes reach, and run `stagewatch slurm --resume {self._run_id}`"
        )

    def _is_resting(self) -> bool:
        run = self._look_up()
        return run is not None and run.state in RESTING_STATES

    def _follow(self, workers: subprocess.Popen[bytes]) -> bool:
        """Return when the workers or the job end, or with False when the run lacks a worker."""
        next_look = 0.0
        while workers.poll() is None and not self._terminated:
            if (now := time.monotonic()) > next_look:
                next_look = now + LOOK_SECONDS
                try:
                    self._leave_if_due()
                    if missing := self._workers.given_up(now):
                        log.info("The run has no worker on %s", ", ".join(sorted(missing)))
                        return False
                except StagewatchError as error:
                    log.warning("%s", error)
            time.sleep(0.2)
        return True

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def _srun(self) -> list[str]:
        worker = [*STAGEWATCH, "worker", "--run", self._run_id, "--slots", str(self._slots)]
        if self._on_loopback:
            worker += ["--address", "127.0.0.1"]
        options = ["--whole", "--cpu-bind=none", "--kill-on-bad-exit", "--wait=0", "--label"]
        return ["srun", *options, "--export=ALL", *worker]

    def _leave_if_due(self) -> None:
        if not self._leaving and (reason := self._reason_to_leave()):
            log.info("Saving, to be requeued: %s", reason)
            self._leaving = True
        if self._leaving:
            # It reaches every process of the step. Workers take it for SIGTERM, and all others
            # ignore it, so the ranks live to save. A worker that is still loading ignores it too,
            # and so it is repeated.
            controller.call("scancel", "--signal=URG", self._job_id)

    def _reason_to_leave(self) -> str | None:
        if self._time_is_short():
            # The limit may have been raised since.
            self._ends_at = time.monotonic() + controller.read_job(self._job_id).seconds_left
            if self._time_is_short():
                return "the time limit is near"
        if blamed := self._to_avoid() & self._nodes:
            return f"{', '.join(sorted(blamed))} is in quarantine"
        return None

    def _time_is_short(self) -> bool:
        return time.monotonic() + LOOK_SECONDS + self._save_seconds > self._ends_at

    def _settle(self) -> int:
        # Requeueing brings a SIGTERM, which the commands that follow it must survive too.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        run, job = self._look_up(), controller.read_job(self._job_id)
        if run and run.state in RESTING_STATES:
            log.info("The run's state is %s", run.state)
            return int(run.state == "failed")
        if job.restarts > self._start.restarts:
            log.info("Slurm has requeued the job")
        elif self._deserves_requeue(job):
            log.info("Requeueing the job")
            controller.insist("scontrol", "requeue", self._job_id)
        else:
            why = "its workers could not start" if job.running else "the job was cancelled"
            log.info("Cancelling the run: %s", why)
            self._client.cancel(self._run_id)
            return 1
        # Slurm takes this only of a pending job, and holds a requeued one back for two minutes.
        excluded = ",".join(sorted(self._excluded | self._to_avoid(self._workers.drained)))
        controller.insist("scontrol", "update", f"JobId={self._job_id}", f"ExcNodeList={excluded}")
        return 0

    def _deserves_requeue(self, job: SlurmJob) -> bool:
        """A requeue would bring even a cancelled job back, or repeat a broken one for ever."""
        if job.preempted or job.seconds_left == 0:
            return True
        return job.running and (self._leaving or not self._workers.failed_to_start())

    def _to_avoid(self, drained: Iterable[str] = ()) -> set[str]:
        with suppress(ServerUnreachable):
            hosts = quarantined_hosts(self._client).union(drained)
            return controller.to_exclude(hosts, self._usable, len(self._nodes))
        return set()

    def _look_up(self) -> Run | None:
        """None while the server is away, which is no reason to give the run up."""
        with suppress(ServerUnreachable):
            return self._client.run(self._run_id)
        return None


def _is_submitting_host() -> bool:
    return (
        os.environ.get("SLURM_SUBMIT_HOST", "").split(".")[0] == socket.gethostname().split(".")[0]
    )
