"""The trainer's next launch on this node, which does its imports while the present one trains."""

import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from stagewatch.protocol.job import (
    JOB_DIR_VARIABLE,
    ORDER_FILE,
    ROOM_VARIABLE,
    TRAINER_MODULE,
    LaunchOrder,
)
from stagewatch.protocol.worker import Lease

from ..watchdog.install import install_probe, probe_environment
from ..watchdog.kept_job import KeptJob
from .job_folder import JobFolder

OF_THE_ATTEMPT = {"STAGEWATCH_RUN_ID", "STAGEWATCH_ATTEMPT", "STAGEWATCH_CHECKPOINT_DIR"}
ROOM_CHARACTERS = 8192
LOADING_SECONDS = 120


class Standby:
    """It has the next job's folder and keeper, so it ends with the agent as any job does."""

    def __init__(self, lease: Lease, worker: str, environment: Mapping[str, str]) -> None:
        """`environment` is the present attempt's: libraries read theirs as they are imported."""
        self._slots, self._began = lease.slots, time.monotonic()
        self._pipe: int | None = None
        self.folder = JobFolder()
        try:
            self.kept = self._start(lease, environment)
        except OSError:
            self.folder.release(remove=True)
            raise
        self.folder.note_holder(worker, [], self.kept.keeper_pid)

    def suits(self, lease: Lease) -> bool:
        return lease.slots == self._slots and self.kept.wait(0) is None

    def is_ready(self) -> bool:
        """It opens its pipe once it is."""
        if self._pipe is None:
            with suppress(OSError):
                self._pipe = os.open(self.folder.path / ORDER_FILE, os.O_WRONLY | os.O_NONBLOCK)
        return self._pipe is not None

    def is_loading(self) -> bool:
        return not self.is_ready() and time.monotonic() < self._began + LOADING_SECONDS

    def launch(self, order: LaunchOrder) -> None:
        assert self._pipe is not None
        os.set_blocking(self._pipe, True)
        with open(self._pipe, "w") as pipe:
            json.dump(order, pipe)

    def discard(self) -> None:
        """For one that no job has taken over."""
        self.kept.end(1)
        self.kept.close()
        self.folder.release(remove=True)
        if self._pipe is not None:
            os.close(self._pipe)

    def _start(self, lease: Lease, environment: Mapping[str, str]) -> KeptJob:
        self.folder.launch.touch()  # The next agent looks for it.
        os.mkfifo(self.folder.path / ORDER_FILE)
        path, files = install_probe(self.folder.watch)
        own = {name: value for name, value in environment.items() if name not in OF_THE_ATTEMPT}
        own |= {JOB_DIR_VARIABLE: str(self.folder.path), ROOM_VARIABLE: "-" * ROOM_CHARACTERS}
        command = [sys.executable, "-P", "-m", f"{TRAINER_MODULE}.standby"]
        if _can_preload_deepspeed(lease, environment):
            command.append(f"{TRAINER_MODULE}.optimizer.deepspeed_zero")
        with open(os.devnull, "wb") as nowhere:
            return KeptJob(command, self.folder.path, probe_environment(own, path, files), nowhere)


def _can_preload_deepspeed(lease: Lease, environment: Mapping[str, str]) -> bool:
    """Where there are GPUs, its import starts CUDA."""
    assert lease.spec.trainer
    parallel = lease.spec.trainer.parallel
    return (parallel.zero > 1 or parallel.sequence > 1) and not environment["CUDA_VISIBLE_DEVICES"]
