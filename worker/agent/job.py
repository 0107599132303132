"""An attempt's processes on this node, with their output, their records and their watchdog."""

import re
import signal
from contextlib import ExitStack

from stagewatch.protocol.job import Outcome
from stagewatch.protocol.ranks import Crash, RankPulse
from stagewatch.protocol.worker import Lease
from stagewatch.redaction import Redactor

from ..delivery.logs import Logs
from ..delivery.records import RankRecords
from ..watchdog import keeper
from ..watchdog.kept_job import UNKILLABLE_SECONDS, KeptJob
from ..watchdog.node import NodeWatch
from .job_folder import JobFolder
from .launch import Start, job_environment, ranks_of, standby_order, write_launch, write_trainer_job
from .mistakes import foreign_gpus, second_launcher, separate_copies
from .node import Node
from .reserves import Reserve

_EXCEPTION_LINE = re.compile(r"[\w.]+(Error|Exception)\b")


class Job(ExitStack):
    """Leaving the context ends whatever still runs, and removes the job's folder."""

    def __init__(self, lease: Lease, node: Node, redactor: Redactor, reserve: Reserve) -> None:
        super().__init__()
        self._lease = lease
        self._node = node
        self._redactor = redactor
        self._reserve = reserve
        self._ranks = ranks_of(lease)
        self.has_own_launcher = bool(lease.spec.script and lease.spec.script.command)
        self._mistake: str | None = None
        self._cut_short = False
        self._seen: set[int] = set()
        self._attached = False
        self._terminated: set[int] = set()
        self.pulses: list[RankPulse] = []
        self.survivors: keeper.Processes = {}

    def start(self, start: Start, token: str) -> None:
        self._port = start.port
        standby = self._reserve.take_standby()
        self.folder = standby.folder if standby else JobFolder()
        self.callback(lambda: self.folder.release(remove=not self.survivors))
        if standby:
            self._own(standby.kept)
        self.logs = Logs(self.folder.pipe, self._ranks, lambda: self.watch.redactor())
        self.callback(self.logs.close)
        self.records = RankRecords(self.folder.records, self._ranks)
        self.watch = NodeWatch(
            self.folder.watch,
            host=self._node.host,
            include_locals=self._lease.spec.watchdog.locals,
            log_tail=self.logs.tail,
            redactor=self._redactor,
            builtin_trainer=self._lease.spec.trainer is not None,
            kill_after=self._lease.spec.watchdog.kill_after,
        )
        if self._lease.spec.trainer:
            write_trainer_job(self._lease, self._node, self.folder, self._reserve.snapshots)
        self.environment = job_environment(self._lease, self._node, self.folder, token, start)
        if standby:
            probed = self.watch.environment(self.environment)
            self.folder.launched.touch()
            standby.launch(standby_order(self._lease, self._node, self.folder, start.port, probed))
            return
        probe = self.watch.environment({})
        command = write_launch(self._lease, self._node, self.folder, start, probe)
        with self.folder.pipe(None).open("wb") as output:
            self._own(KeptJob(command, self.folder.path, self.environment, output))

    def _own(self, kept: KeptJob) -> None:
        self._kept = kept
        self.callback(self._kept.close)
        self.callback(lambda: None if self.survivors else self.kill())
        self.folder.note_holder(self._node.name, self._lease.slots, self._kept.keeper_pid)

    @property
    def exit_code(self) -> int | None:
        """The launcher's."""
        return self._kept.wait(0)

    @property
    def succeeded(self) -> bool:
        """An `exit 0` among the setup lines is not success, nor one that hides a rank's crash."""
        if self.exit_code != 0 or self._cut_short or not self.folder.launched.exists():
            return False
        crash = self.watch.first_crash() if self.has_own_launcher else None
        return crash is None or crash.secondary

    def goes_on(self, *, stopping: bool) -> bool:
        """A shell may leave its ranks in the background, or die of the signal to save."""
        if self.exit_code is None:
            return True
        if not (self.has_own_launcher and (stopping or self.exit_code == 0)):
            return False
        return self._ranks_live()

    def find_mistake(self) -> bool:
        """Whether the ranks show a launch that must not go on. `refusal` then says why."""
        table = self.watch.rank_table
        if self._lease.spec.script and not self._mistake:
            found = [separate_copies(table)]
            if self.has_own_launcher:
                given = self._node.slots.environment(self._lease.slots)["CUDA_VISIBLE_DEVICES"]
                new = [probed for probed in table.ranks.values() if probed.pid not in self._seen]
                self._seen.update(probed.pid for probed in new)
                found += [foreign_gpus(probed, given) for probed in new]
            else:
                found.append(second_launcher(table, self.folder.path, self._port))
            self._mistake = next(filter(None, found), None)
        return self._mistake is not None

    def is_watched(self) -> bool:
        """The watchdog starts after a script's setup lines, which may take any time."""
        if not self._attached and self.folder.launched.exists():
            self.watch.attach(self._kept.keeper_pid)
            self._attached = True
        return self._attached

    def terminate_ranks(self) -> None:
        """Each once, as it appears, and none where Slurm has seen to it."""
        if self._terminated or not self.folder.terminated.exists():
            new = {p.pid for p in self.pulses if p.pid and p.state != "exited"} - self._terminated
            if self.has_own_launcher and not (self.pulses or self._terminated):
                new = set(self._kept.processes())  # One process that trains alone is no rank.
            if new:
                self.folder.terminated.touch()
            keeper.send(new, signal.SIGTERM)
            self._terminated |= new

    def kill(self) -> None:
        """Kill every process. Those that will not go become `survivors`, and keep their slots."""
        self._cut_short |= self.has_own_launcher and self._ranks_live()
        self.survivors = self._kept.end(UNKILLABLE_SECONDS * 3 / 4)
        if self.survivors:
            # The wait that is left lets a heartbeat say so, before the attempt's end frees them.
            self._node.withholding.add(self._lease.slots, self.survivors)
            self.survivors = self._kept.end(UNKILLABLE_SECONDS / 4)

    def refusal(self) -> Outcome | None:
        if self.folder.problem.exists():
            message = self.folder.problem.read_text(encoding="utf-8", errors="replace")
            return Outcome(result="failed", message=message)
        return Outcome(result="failed", message=self._mistake) if self._mistake else None

    def with_exception(self, crash: Crash | None) -> Crash | None:
        """mp.spawn catches a rank's exception, and has its parent print it."""
        heading, text = "terminated with the following error:\n", "\n".join(self.logs.tail(None))
        if crash and crash.summary == "exited with status 1" and heading in text:
            traceback = text.rpartition(heading)[2].partition("\n\n")[0].strip()
            if raised := list(filter(_EXCEPTION_LINE.match, traceback.splitlines())):
                changes = {"summary": raised[-1][:300], "traceback": traceback}
                return crash.model_copy(update=changes)
        return crash

    def launcher_crash(self) -> Crash:
        """For a failure in which no rank had a part."""
        lines = [line for line in self.logs.tail(None) if line.strip()]
        launcher = "script.command" if self.has_own_launcher else "torchrun"
        who = launcher if self.folder.launched.exists() else "script.setup"
        summary = f"{who} exited with status {self.exit_code}"
        if self.exit_code == 128 + signal.SIGKILL:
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

    def _ranks_live(self) -> bool:
        self.watch.rank_table.refresh()
        ranks = self.watch.rank_table.ranks.values()
        return any(p.alive for p in ranks) or bool(self._terminated & self._kept.processes().keys())
