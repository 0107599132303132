"""One attempt on this node, from its lease to its last record, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import TypeVar

from stagewatch.diagnosis.hardware import may_be_infrastructure
from stagewatch.errors import StagewatchError
from stagewatch.protocol.job import Notice, Outcome
from stagewatch.protocol.ranks import Crash
from stagewatch.protocol.worker import (
    LAST_EVIDENCE,
    Assignment,
    AttemptPulse,
    Captured,
    Ended,
    Lease,
    ProfileOrder,
    Record,
)
from stagewatch.redaction import Redactor

from ..delivery.journal import Journal
from ..delivery.link import Away, Link
from ..delivery.uploader import Uploader
from ..watchdog.background import in_background
from ..watchdog.kept_job import describe_survivors
from .catching_up import find_unknown, missing_metrics
from .gpu_health import check_slots
from .job import Job
from .launch import Start, own_checkpoints, ranks_of
from .network import free_port
from .node import Node
from .preparation import prepare
from .script_care import ScriptCare

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.25
HURRIED_TICK_SECONDS = 0.05
"""While a restart waits for something."""
AFTER_CRASH_SECONDS = 10
"""For the other ranks' last words. torchrun would wait 30 s for one that cannot take SIGTERM."""
SIGNAL_SKEW_SECONDS = 1


class _Withdrawn(Exception):
    """The attempt was called off before its launch."""


class Attempt:
    def __init__(
        self,
        attempt_id: str,
        lease: Lease,
        node: Node,
        link: Link,
        uploader: Uploader,
        news: threading.Event,
    ) -> None:
        self.pulse = AttemptPulse(attempt_id=attempt_id)
        self.lease = lease
        self._id = attempt_id
        self._node = node
        self._link = link
        self._uploader = uploader
        self._news = news
        self._redactor = Redactor(node.environment, {"TOKEN": link.token})
        self._redactor.learn_script(lease.spec.script.model_dump() if lease.spec.script else {})
        self._journal = Journal(uploader.open(attempt_id), self._redactor, node.name)
        self._stop = self._kill = False
        self._stop_request: int | None = None
        self._capture: int | None = None
        self._captured: int | None = None
        self._profile: ProfileOrder | None = None
        self._watchdog_failed = self._has_survivors = self._blamed = False
        self._reserve = node.reserves.take(lease)
        self._ordered = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"attempt {attempt_id}", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def _label(self) -> str:
        return f"Attempt {self.lease.attempt} of run {self.lease.run_id}"

    def obey(self, assignment: Assignment) -> None:
        if assignment.lease and self.pulse.found:
            self.lease = assignment.lease
            self._publish(found=None)
        self._profile = assignment.profile
        if assignment.capture not in (None, self._capture):
            self._capture = assignment.capture
            self._ordered.set()
        self._blamed |= assignment.blamed
        if assignment.want == "save_and_stop":
            self._stop_request = assignment.stop_request
            self.stop()
        elif assignment.want == "kill":
            self.kill()

    def stop(self) -> None:
        self._stop = True
        self._ordered.set()

    def kill(self) -> None:
        self._kill = True
        self._ordered.set()

    def _run(self) -> None:
        try:
            ending = self._prepare_and_run()
        except _Withdrawn:
            ending = [] if self._kill else [Outcome(result="stopped")]
            ending.append(Ended(exit_code=None, killed=True))
        except StagewatchError as error:
            ending = [Outcome(result="failed", message=str(error)), Ended(exit_code=None)]
        except Exception as error:
            log.exception("%s failed in the agent", self._label)
            summary = f"worker {self._node.name} could not run the job: {error!r}"
            crash = Crash(rank=ranks_of(self.lease)[0], host=self._node.host, summary=summary)
            ending = [Ended(exit_code=None, crash=crash)]
        gone = [rank.model_copy(update={"state": "exited"}) for rank in self.pulse.ranks]
        self._publish(ranks=gone, stalled_seconds=None)
        if may_restart := self._may_restart(ending):
            self._reserve.lease = self.lease
            self._node.reserves.keep(self._reserve)
        self._journal.record(ending)
        self._uploader.hurry()
        log.info("%s %s", self._label, self._journal.ending)
        if not may_restart:
            self._reserve.close()

    def _may_restart(self, ending: list[Record]) -> bool:
        """From this node's reserve. A process that cannot be killed may yet write to it."""
        meant = any(
            isinstance(record, Outcome) or (isinstance(record, Ended) and record.exit_code == 0)
            for record in ending
        )
        is_over = meant or self._journal.has_outcome or self._has_survivors
        return self.lease.spec.trainer is not None and not is_over

    def _prepare_and_run(self) -> list[Record]:
        if self.lease.node_rank == 0:
            self._catch_up()
        lease = self.lease
        log.info("%s starts on slots %s", self._label, lease.slots)
        self._journal.record(self._await(lambda: prepare(lease, self._node, self._fetch_code)))
        chosen = None
        if checkpoints := own_checkpoints(lease, self._node):
            self._journal.record(self._await(checkpoints.choose))
            chosen = checkpoints.chosen
        elif lease.spec.script and lease.spec.script.checkpoints:
            chosen = next(iter(lease.resume_from), None)
        if self._stop or self._kill:
            raise _Withdrawn
        # The other nodes start once the port is known, and so find the run's folder made.
        start = Start(lease.master_port or free_port(), chosen)
        self._publish(master_port=start.port, own_checkpoint=chosen)
        while self._reserve.standby_is_loading():
            if self._stop or self._kill:
                raise _Withdrawn
            time.sleep(HURRIED_TICK_SECONDS)
        with Job(lease, self._node, self._redactor, self._reserve) as job:
            job.start(start, self._link.token)
            care = ScriptCare(lease, job, checkpoints) if lease.spec.script else None
            killed = self._supervise(job, care)
            return self._conclude(job, care, killed=killed)

    def _catch_up(self) -> None:
        self._publish(found=self._await(lambda: find_unknown(self.lease)))
        while self.pulse.found:
            if self._stop or self._kill:
                raise _Withdrawn
            time.sleep(TICK_SECONDS)
        self._journal.record(self._await(lambda: list(missing_metrics(self.lease))))

    def _await(self, work: Callable[[], T]) -> T:
        """Work in the run's folder. If that is on a dead mount, a stop must still be obeyed."""
        result = in_background(work)
        while not wait([result], TICK_SECONDS).done:
            if self._stop or self._kill:
                raise _Withdrawn
        return result.result()

    def _fetch_code(self, sha256: str) -> bytes:
        while not (self._stop or self._kill):
            try:
                return self._link.fetch_code(sha256)
            except Away:
                time.sleep(1)
        raise _Withdrawn

    def _supervise(self, job: Job, care: ScriptCare | None) -> bool:
        """Return when the job has ended or must, and say whether that is the agent's decision."""
        crashed_at = None
        while job.goes_on(stopping=self._stop or self._node.leaving.is_set()):
            self._ordered.clear()
            now = time.monotonic()
            self._collect(job)
            with self._sparing_the_job():
                self._watch(job)
                if job.find_mistake():
                    return True
                # A rank that dies of a stop's SIGTERM must not cut another's save short, and a
                # job's own launcher may start it again.
                spared = job.folder.terminated.exists() or job.has_own_launcher
                if not (crashed_at or spared) and job.watch.first_crash():
                    crashed_at = now
            if care:
                with self._sparing_the_job():
                    self._journal.record(care.look(now))
            if self._kill or (care and care.superseded):
                return crashed_at is None
            if crashed_at is not None and now > crashed_at + AFTER_CRASH_SECONDS:
                return False
            if self._stop and not self._ask_to_stop(job, care):
                return True
            # Its imports would slow the start down, so the standby comes once steps are made.
            if not care and any(rank.phase == "train" for rank in job.pulses):
                self._reserve.warm_up(self._node.name, job.environment)
            self._pause(job)
        return False

    def _pause(self, job: Job) -> None:
        """Until the next tick, an order, or the launcher's end."""
        ran, until = job.exit_code is None, time.monotonic() + TICK_SECONDS
        while time.monotonic() < until and not self._ordered.wait(HURRIED_TICK_SECONDS):
            if ran and job.exit_code is not None:
                return

    def _ask_to_stop(self, job: Job, care: ScriptCare | None) -> bool:
        """False for a script that has no ranks yet, and so nothing to save."""
        job.folder.ask_to_stop(None if self._node.leaving.is_set() else self._stop_request)
        if care:
            launched = job.has_own_launcher and job.folder.launched.exists()
            if not (launched or any(rank.pid for rank in job.pulses)):
                return False
            care.insist_on_stop()
        return True

    def _watch(self, job: Job) -> None:
        if job.is_watched():
            job.pulses = job.watch.pulse()
            self._publish(ranks=job.pulses, stalled_seconds=job.watch.stalled_seconds())
            self._journal.record(job.watch.warnings())
        self._journal.record(job.watch.profile_orders.follow(self._profile))
        if self._capture is not None and self._capture != self._captured:
            number = self._captured = self._capture
            self._send_evidence(job, number)

    def _send_evidence(self, job: Job, number: int) -> None:
        captured = Captured(attempt_id=self._id, capture=number, evidence=job.watch.capture())
        self._uploader.send_evidence(captured)

    def _conclude(self, job: Job, care: ScriptCare | None, *, killed: bool) -> list[Record]:
        crash = None
        with self._sparing_the_job():
            job.is_watched()
            crash = job.watch.first_crash()
            job.find_mistake()
        self._end(job)
        if not (job.succeeded or self._stop):
            with self._sparing_the_job():
                self._send_evidence(job, LAST_EVIDENCE)
        job.logs.close()
        crash = job.with_exception(crash)
        self._collect(job)
        if care:
            with self._sparing_the_job():
                self._journal.record(care.last_look())
        if (self._blamed or (crash and may_be_infrastructure(crash))) and not job.survivors:
            self._journal.record(check_slots(self._node, self.lease.slots))
        preempted = self._preempted()
        if not preempted and (refusal := job.refusal()):
            return [refusal, Ended(exit_code=None)]
        outcome = care.outcome(succeeded=job.succeeded, preempted=preempted) if care else None
        ending: list[Record] = [outcome] if outcome else []
        if job.succeeded:
            return [*ending, Ended(exit_code=0)]
        if care and outcome:
            outcome.unsaved, killed = care.why_unsaved(crash, killed=self._kill), True
        if preempted and not (self._kill or self._journal.has_outcome):
            unsaved = "it ended as its worker left" if job.pulses else None
            outcome = outcome or Outcome(result="stopped", unsaved=unsaved)
            return [outcome, Ended(exit_code=job.exit_code, killed=True)]
        if crash is None and not killed:
            crash = job.launcher_crash()
        return [*ending, Ended(exit_code=job.exit_code or 1, killed=killed, crash=crash)]

    def _preempted(self) -> bool:
        """Whether the worker is leaving. The signal for that may have ended the job just before.

        Slurm sends it to every process of a step, and a shutdown to every process of the host.
        """
        return self._node.leaving.wait(SIGNAL_SKEW_SECONDS if self._node.only_run else 0)

    def _end(self, job: Job) -> None:
        job.kill()
        if job.survivors:
            self._has_survivors = True
            message = (
                f"{describe_survivors(job.survivors, self._node.host)}. The attempt ends without "
                f"it, and worker {self._node.name} withholds its slots until it has gone."
            )
            log.error("%s: %s", self._label, message)
            self._journal.record([Notice(kind="unkillable", level="error", message=message)])

    def _collect(self, job: Job) -> None:
        self._journal.record(job.records.take())
        self._journal.record_logs(job.logs.take())

    def _publish(self, **changes: object) -> None:
        before, self.pulse = self.pulse, self.pulse.model_copy(update=changes)
        if _headline(before) != _headline(self.pulse):
            self._news.set()

    @contextmanager
    def _sparing_the_job(self) -> Iterator[None]:
        """A fault in the watchdog is no reason to end a job that may be healthy."""
        try:
            yield
        except Exception as error:
            if not self._watchdog_failed:
                self._watchdog_failed = True
                log.exception("The watchdog failed")
                message = (
                    f"The watchdog on {self._node.host} failed, and may miss a hang: {error!r}"
                )
                self._journal.record([Notice(kind="watchdog_failed", message=message)])


def _headline(pulse: AttemptPulse) -> object:
    """What is worth a heartbeat of its own when it changes."""
    started = sum(rank.pid is not None for rank in pulse.ranks)
    return pulse.master_port, pulse.found, pulse.stalled_seconds is None, started
