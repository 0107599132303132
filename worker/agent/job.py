"""An attempt's processes on this node, with their output, their records and their watchdog."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

from stagewatch.protocol.job import Outcome
from stagewatch.protocol.ranks import Crash, RankPulse
from stagewatch.protocol.worker import Lease, Record
from stagewatch.redaction import Redactor

from ..watchdog.node import NodeWatch
from . import keeper
from .job_folder import JobFolder
from .launch import job_environment, write_launch
from .logs import Logs
from .node import Node
from .records import RankRecords

_EXCEPTION_LINE = re.compile(r"[\w.]+(Error|Exception)\b")


class Job(ExitStack):
    """Leaving the context ends whatever still runs, and removes the job's folder."""

    def __init__(self, lease: Lease, node: Node, redactor: Redactor) -> None:
        super().__init__()
        self._lease = lease
        self._node = node
        self._redactor = redactor
        self._ranks = ranks_of(lease)
        self._attached = False
        self.pulses: list[RankPulse] = []

    def start(self, port: int, token: str) -> None:
        self.folder = JobFolder()
        self.callback(self.folder.remove)
        self.logs = Logs(self.folder.pipe, self._ranks, self._redactor)
        self.callback(self.logs.close)
        self._records = RankRecords(self.folder.records, self._ranks)
        self.watch = NodeWatch(
            self.folder.watch,
            host=self._node.host,
            include_locals=self._lease.spec.watchdog.locals,
            log_tail=self.logs.tail,
            builtin_trainer=self._lease.spec.trainer is not None,
            kill_after=self._lease.spec.watchdog.kill_after,
        )
        self.callback(self.watch.end)
        probe = self.watch.environment({})
        command = write_launch(self._lease, self._node, self.folder, port, probe)
        with self.folder.pipe(None).open("wb") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(self.folder.path), *command],
                env=job_environment(self._lease, self._node, self.folder, token),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )
        self.callback(self.kill, patience=None)

    @property
    def exit_code(self) -> int | None:
        """The launcher's, once every process of the job is gone."""
        return self._keeper.poll()

    @property
    def succeeded(self) -> bool:
        """An `exit 0` among the setup lines is not success."""
        return self.exit_code == 0 and self.folder.launched.exists()

    def is_watched(self) -> bool:
        """The watchdog starts after a script's setup lines, which may take any time."""
        if not self._attached and self.folder.launched.exists():
            self.watch.attach(self._keeper.pid)
            self._attached = True
        return self._attached

    def take_records(self) -> list[Record]:
        return self._records.take()

    def terminate_ranks(self) -> None:
        for pulse in self.pulses:
            if pulse.pid and pulse.state != "exited":
                with suppress(ProcessLookupError):
                    os.kill(pulse.pid, signal.SIGTERM)

    def kill(self, patience: float | None) -> bool:
        """Kill every process, and say whether all were gone in time."""
        assert self._keeper.stdin is not None
        if not self._keeper.stdin.closed:
            with suppress(BrokenPipeError), self._keeper.stdin as order:
                order.write(b"\n")
        self._keeper.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(patience)
        return self.exit_code is not None

    def refusal(self) -> Outcome | None:
        if self.folder.problem.exists():
            message = self.folder.problem.read_text(encoding="utf-8", errors="replace")
            return Outcome(result="failed", message=message)
        return None

    def launcher_crash(self) -> Crash:
        """For a failure in which no rank had a part."""
        lines = [line for line in self.logs.tail(None) if line.strip()]
        who = "torchrun" if self.folder.launched.exists() else "script.setup"
        summary = f"{who} exited with status {self.exit_code}"
        if self.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            summary, lines = f"{who} was killed by SIGKILL", []
        exceptions = [line for line in lines if _EXCEPTION_LINE.match(line)]
        if telling := exceptions or lines:
            summary += f": {telling[-1][:300]}"
        return Crash(
            rank=self._ranks[0],
            host=self._node.host,
            summary=summary,
            traceback="\n".join(lines[-40:]) or None,
            # Node 0 hosts the store, so its failure fails the other nodes' launchers too.
            secondary=self._lease.node_rank > 0 and self.folder.launched.exists(),
        )


def ranks_of(lease: Lease) -> range:
    count = len(lease.slots)
    return range(lease.node_rank * count, (lease.node_rank + 1) * count)
