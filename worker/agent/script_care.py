"""What a script needs from the agent that the built-in trainer sees to itself."""

import math
import signal
import time
from concurrent.futures import Future, wait
from pathlib import Path

from stagewatch.protocol.job import HEEDS_STOP, Notice, Outcome
from stagewatch.protocol.ranks import Crash
from stagewatch.protocol.worker import Lease, Record

from ..watchdog.background import in_background
from ..watchdog.checkpoints.tracker import JobCheckpoints
from ..watchdog.processes import status_field
from .job import Job
from .run_folder import RunFolder

LOOK_SECONDS = 2
"""How often the run's folder is looked at; it is usually on a network file system."""
LAST_LOOK_SECONDS = 10
DEAF_SECONDS = 300
"""A preemptible script that has shown no way to stop after this long gets a warning."""


class ScriptCare:
    def __init__(self, lease: Lease, job: Job, checkpoints: JobCheckpoints | None) -> None:
        self._checkpoints = checkpoints
        self._ranks = lease.nodes * len(lease.slots)
        self._counted = False
        self._attempt = lease.attempt
        self._job = job
        self._folder = RunFolder(Path(lease.run_dir))
        self._used = bool(lease.resume_from) or lease.node_rank > 0
        self._first_node = lease.node_rank == 0
        self._handles_sigterm: bool | None = None
        self._next_look = 0.0
        self._next_stop_check = 0.0 if lease.spec.preemptible and self._first_node else math.inf
        self._deaf_at = time.monotonic() + DEAF_SECONDS
        self._listing: Future[None] | None = None
        self._saved = False
        self.superseded = False
        """All attempts share one folder, so one that was cut off must not outlive its successor."""

    def look(self, now: float) -> list[Record]:
        table = self._job.watch.rank_table
        saved = self._checkpoints.look(table) if self._checkpoints else []
        return [*self._look_at_folder(now), *saved, *self._count_ranks(), *self._check_stop(now)]

    def last_look(self) -> list[Record]:
        records: list[Record] = [*self._look_at_folder(time.monotonic(), last=True)]
        table, succeeded = self._job.watch.rank_table, self._job.succeeded
        if self._checkpoints:
            records += self._checkpoints.last_look(table, succeeded=succeeded)
        records += self._count_ranks()
        if succeeded and self._first_node and len(table.ranks) > 1 and not self._counted:
            message = (
                "The ranks never joined a process group. If they were meant to train one model "
                "together, each has trained a separate copy."
            )
            records.append(Notice(kind="no_process_group", message=message))
        return records

    def _count_ranks(self) -> list[Notice]:
        ranks = self._job.watch.rank_table.ranks.values()
        sizes = [probed.header.world_size for probed in ranks if probed.joined in ("yes", "left")]
        if self._counted or not sizes:
            return []
        self._counted = True
        if sizes[0] == self._ranks or not (self._first_node and self._job.has_own_launcher):
            return []
        message = (
            f"script.command has made a process group of {sizes[0]:.0f}, but the run has "
            f"{self._ranks} slots. Give its launcher $NPROC_PER_NODE, $NNODES and $NODE_RANK."
        )
        return [Notice(kind="ranks_and_slots_differ", message=message)]

    def _look_at_folder(self, now: float, *, last: bool = False) -> list[Notice]:
        """Once the run's folder holds something, no attempt may start without it."""
        if last or (now >= self._next_look and (self._listing is None or self._listing.done())):
            self._next_look = now + LOOK_SECONDS
            # A mount that hangs must not hang the thread that reports the job's stall.
            self._listing = in_background(self._list)
            wait([self._listing], LAST_LOOK_SECONDS if last else 0)
        if self._used or not self._saved:
            return []
        self._used = True
        path = str(self._folder.script)
        message = f"The script keeps checkpoints in {path}."
        kind = "checkpoint_folder_used"
        return [Notice(kind=kind, level="info", message=message, data={"path": path})]

    def _list(self) -> None:
        self.superseded = self._folder.newest_attempt() > self._attempt
        self._saved = self._saved or self._folder.script_has_saved()

    def _check_stop(self, now: float) -> list[Notice]:
        """The service preempts a script only once it has shown that it can be asked to save."""
        if now < self._next_stop_check:
            return []
        self._next_stop_check = now + 1
        if self._job.folder.listening.exists() or self._catches_sigterm():
            self._next_stop_check = math.inf
            return [Notice(kind=HEEDS_STOP, level="info", message="The script can be preempted.")]
        if now < self._deaf_at:
            return []
        self._deaf_at = math.inf
        message = (
            "The run is preemptible, but it would lose its work, so it is not preempted until the "
            "script calls stagewatch.should_stop or handles SIGTERM."
        )
        return [Notice(kind="not_preemptible", message=message)]

    def _catches_sigterm(self) -> bool:
        caught = (status_field(p.pid, "SigCgt") for p in self._job.pulses if p.pid)
        return any(int(mask or "0", 16) & 1 << signal.SIGTERM - 1 for mask in caught)

    def insist_on_stop(self) -> None:
        """A script that never asks `should_stop` learns of a stop in the usual way."""
        if not self._job.folder.listening.exists():
            if self._handles_sigterm is None and not self._job.folder.terminated.exists():
                self._handles_sigterm = self._catches_sigterm()
            self._job.terminate_ranks()

    def outcome(self, *, succeeded: bool, preempted: bool) -> Outcome | None:
        """A script that was asked to stop also exits with 0, and has not finished."""
        folder = self._job.folder
        told = folder.stopping.exists() or (preempted and not folder.listening.exists())
        if folder.terminated.exists() or (told and succeeded):
            return Outcome(result="stopped")
        return Outcome(result="completed") if succeeded else None

    def why_unsaved(self, crash: Crash | None, *, killed: bool) -> str | None:
        """For a script that was sent SIGTERM. After a save, many exit with the signal's status."""
        if killed:
            return "it was killed before it had stopped; see STAGEWATCH_STOP_TIMEOUT"
        if crash and not crash.secondary and not crash.summary.startswith("exited with"):
            return f"rank {crash.rank} failed: {crash.summary}"
        if self._first_node and self._handles_sigterm is False:
            return "the script neither calls should_stop nor handles SIGTERM"
        return None
