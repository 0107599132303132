"""One launch of the command that `watch` guards."""

import os
import shutil
import time

from stagewatch.config.spec import WatchdogSpec
from stagewatch.errors import StagewatchError
from stagewatch.report.wording import duration
from stagewatch.settings import Settings

from ..watchdog import keeper
from ..watchdog.checkpoints.tracker import with_checkpoint
from ..watchdog.host import host_name
from ..watchdog.install import make_job_folder
from ..watchdog.kept_job import KeptJob, describe_survivors, torchrun_grace
from ..watchdog.node import NodeWatch
from .onlooker import Onlooker
from .report_folder import say
from .signals import SignalRelay

MEMORY_NEEDED = 256 << 20
"""A container's 64 MB are left to its loaders and to NCCL."""
QUIET_SECONDS = 5
"""A shorter wait for the ranks needs no explanation."""


class Launch:
    """The job inherits the standard streams themselves, unless the onlooker has others."""

    def __init__(
        self,
        command: list[str],
        limits: WatchdogSpec,
        attempt: int,
        relay: SignalRelay,
        checkpoint: str | None,
        onlooker: Onlooker,
    ) -> None:
        self._onlooker = onlooker
        self._relay = relay
        self._stop_timeout = Settings().stop_timeout
        self._exited: float | None = None
        self._stopping: float | None = None
        self._explained = False
        self._folder = make_job_folder("stagewatch-", MEMORY_NEEDED)
        self.node = NodeWatch(
            self._folder,
            host=host_name(),
            redactor=onlooker.redactor,
            include_locals=limits.locals,
            kill_after=None if limits.on_hang == "report" else limits.kill_after,
        )
        variables = torchrun_grace(self._stop_timeout) | with_checkpoint(os.environ, checkpoint)
        variables["STAGEWATCH_ATTEMPT"] = str(attempt)
        streams = onlooker.connect(self._folder, self.node, variables)
        try:
            environment = self.node.environment(variables)
            self._job = KeptJob(command, self._folder, environment, streams=streams)
        except OSError as error:
            onlooker.disconnect()
            shutil.rmtree(self._folder, ignore_errors=True)
            raise StagewatchError(
                f"cannot run {command[0]}: {error.strerror}; give a program that is on PATH, "
                "such as `stagewatch watch -- torchrun train.py`"
            ) from None
        relay.attach(self._job.pid)
        if relay.ending:  # It came while the job was being started.
            keeper.send([self._job.pid], relay.ending)
        self.node.attach(self._job.keeper_pid)

    def wait(self, seconds: float) -> int | None:
        """The command's exit status, as a shell gives it, or None while the job goes on."""
        if (status := self._job.wait(seconds)) is None:
            return None
        self._relay.launcher = None
        self._relay.catch_up()
        now = time.monotonic()
        self._exited = self._exited or now
        if not self._outlives_command(status) or self._relay.interrupts > 1:
            return status
        if status or self._relay.ending:
            self._stopping = self._stopping or now
            if now > self._stopping + self._stop_timeout:
                allowed = duration(self._stop_timeout)
                say(f"ending the job: it has not stopped in {allowed} (STAGEWATCH_STOP_TIMEOUT)")
                return status
        if not self._explained and now > self._exited + QUIET_SECONDS:
            self._explained = True
            say("the command has exited, and its job still runs; waiting for it")
        return None

    def close(self) -> None:
        """End the command, the ranks and their loaders. What the job has detached goes on."""
        survivors = self._job.end()
        self._onlooker.disconnect()
        if survivors:
            say(f"warning: {describe_survivors(survivors, host_name())}")
        else:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._relay.launcher = None
        self._job.close()

    def _outlives_command(self, status: int) -> bool:
        """A shell dies of a signal without passing it on, or waiting for its ranks to save."""
        relay, own_group = self._relay, os.getpgrp()
        killed_by = relay.last_of([status - 128])
        if status and not (killed_by or relay.ending):
            return False
        job = self._job.processes()
        training = keeper.training_processes(job, self._folder, self._job.pid)
        others = {
            pid
            for pid, process in job.items()
            if killed_by and process.group == own_group and pid not in training
            if not (process.under_nohup or process.ignores(killed_by))
        }
        if (killed_by or relay.ending) and (number := relay.unshared):
            relay.unshared = None
            # A launcher that still lives passes it on to the ranks in other groups.
            untold = (p for p in training if job[p].group == own_group or job[p].parent not in job)
            keeper.send({*others, *untold}, number)
        return bool(others or job.keys() & keeper.rank_groups(self._folder))
