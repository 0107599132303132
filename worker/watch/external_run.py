"""`watch --server`: shows the job as a run. Nothing here decides, or waits for the server."""

import logging
import math
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stagewatch.config.spec import WatchdogSpec
from stagewatch.diagnosis.evidence import Bundle
from stagewatch.protocol.external import Ending, Part
from stagewatch.protocol.ranks import Crash
from stagewatch.protocol.worker import Captured, Ended, Judged, Record, Reported
from stagewatch.redaction import Redactor
from stagewatch.report.model import Report
from stagewatch.report.wording import printable
from stagewatch.script import RECORDS_VARIABLE
from stagewatch.settings import Settings
from stagewatch.slowness.evidence import Profiles

from ..delivery.courier import Courier
from ..delivery.journal import Journal
from ..delivery.link import Link
from ..delivery.records import RankRecords
from ..watchdog.node import NodeWatch
from .job_output import JobOutput
from .node_group import NodeGroup
from .onlooker import Onlooker
from .report_folder import say
from .shared_run import ALONE_SECONDS, SharedRun

log = logging.getLogger(__name__)

MOST_EVIDENCE_BYTES = 24 << 20
SAVE_SECONDS = 10
"""How exactly the next `watch` knows when this one was killed."""

_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.\w+|deepspeed|accelerate) ")


@contextmanager
def _sparing_the_job() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("Some of the run cannot be recorded (%r)", error)


class ExternalRun(Onlooker):
    redactor: Redactor

    def __init__(
        self,
        group: NodeGroup,
        name: str | None,
        command: list[str],
        limits: WatchdogSpec,
        restarts: int,
    ) -> None:
        logging.getLogger("stagewatch").addHandler(_SayOnce())
        settings = Settings()
        self._link = Link(settings)
        self._group = group
        self.redactor = Redactor(os.environ, {"TOKEN": self._link.token})
        self.redactor.learn(arguments=command)
        words = [printable(word) for word in self.redactor.arguments(command)]
        self._shared = SharedRun(group)
        self._node: NodeWatch | None = None
        self._template = Part(
            run_id=group.me.run,
            name=name or default_name(words),
            command=shlex.join(words)[:100_000],
            watchdog=limits,
            max_restarts=min(restarts, 10**6),
            attempt=1,
            host=group.me.host[:200],
            started=0,
            seen=0,
        )
        self._courier = Courier(self._link, settings.make_home(), self._template.host)
        self._announced: str | None = None
        self._expects_ranks = bool(_LAUNCHER.search(" ".join(command)))

    @property
    def cancelled(self) -> bool:
        return self._group.me.run in self._courier.cancelled

    def begin(self) -> None:
        me, now = self._group.me, time.time()
        news = {"run_id": me.run, "attempt": me.attempt, "started": now, "seen": now}
        self._parcel, self._spool = self._courier.open(self._template.model_copy(update=news))
        self._parcel.ready = self._shared.ready
        self._journal = Journal(self._spool, self.redactor, me.host)
        self._began = self._saved = time.monotonic()
        self._captured: int | None = None

    @_sparing_the_job()
    def connect(self, folder: Path, node: NodeWatch, variables: dict[str, str]) -> tuple[int, int]:
        variables.pop("STAGEWATCH_TOKEN", None)
        self._node = node
        (folder / "records").mkdir()
        self._records = RankRecords(folder / "records", ())
        self._output = JobOutput(folder, node.redactor)
        variables[RECORDS_VARIABLE] = str(folder / "records")
        return self._output.descriptors

    @_sparing_the_job()
    def look(self) -> None:
        self._collect(last=False)
        parcel = self._parcel
        if self._node and parcel.capture not in (None, self._captured):
            number = self._captured = parcel.capture or 0
            evidence = self._node.capture()
            self._courier.answer(Captured(attempt_id=parcel.id, capture=number, evidence=evidence))
        if self._node:
            self.record(self._node.profile_orders.follow(parcel.profile))

    @_sparing_the_job()
    def disconnect(self) -> None:
        self._output.drain()
        self._collect(last=True)

    def record(self, records: Iterable[Record]) -> None:
        self._journal.record(records)

    @_sparing_the_job()
    def report(self, name: str, report: Report, bundle: Bundle, news: bool) -> None:
        """A long stall's report is renewed often, and must not pile up while the server is away."""
        if not (news or self._spool.size < MOST_EVIDENCE_BYTES):
            return
        self._collect(last=False)
        if len(bundle.to_json()) > MOST_EVIDENCE_BYTES:
            note = f"The evidence is too large for the server. {self._template.host} has it."
            report, bundle = report.model_copy(update={"notes": [*report.notes, note]}), Bundle()
        self.record([Reported(name=name, time=time.time(), report=report, bundle=bundle)])
        self._courier.hurry()

    @_sparing_the_job()
    def judge(self, findings: list[Judged]) -> None:
        for judged in findings:
            if judged.report.trigger == "slowdown" or self._spool.size < MOST_EVIDENCE_BYTES:
                fits = len(judged.profiles.to_json()) <= MOST_EVIDENCE_BYTES
                self.record([judged if fits else Judged(report=judged.report, profiles=Profiles())])

    @_sparing_the_job()
    def end(self, ending: Ending, status: int, crash: Crash | None) -> None:
        self._update(math.inf, ending=ending)
        self.record([Ended(exit_code=status, killed=ending.result == "hung", crash=crash)])
        self._courier.hurry()

    def close(self) -> None:
        if not self._courier.close():
            say("the server lacks some of this run; the next `watch --server` here sends the rest")

    def _collect(self, last: bool) -> None:
        assert self._node
        me, table = self._group.me, self._node.rank_table
        logs, records = self._output.take(table, last=last), self._records.take()
        seconds, changes = time.monotonic() - self._began, dict[str, object]()
        self._expects_ranks |= bool(me.ranks)
        if me.ranks:
            changes["ranks"] = [pulse.model_copy(update={"channels": []}) for pulse in me.ranks]
            changes["world_size"] = table.world_size or 1
        if self._parcel.part.running_since is None and (
            records
            or me.ranks_in("running", "waiting")
            or (self._parcel.ready and seconds > ALONE_SECONDS and not self._expects_ranks)
        ):
            changes["running_since"] = time.time()
        self._update(seconds, **changes)
        self._journal.record_logs(logs)
        self.record(records)

    def _update(self, seconds: float, **changes: object) -> None:
        me, parcel, before = self._group.me, self._parcel, self._parcel.part
        self._shared.update(self._node.rank_table if self._node else None, seconds)
        changes |= {"run_id": me.run, "attempt": me.attempt, "seen": time.time()}
        parcel.part = part = before.model_copy(update=changes)
        if _headline(part) != _headline(before) or time.monotonic() > self._saved + SAVE_SECONDS:
            self._saved = time.monotonic()
            parcel.save()
        parcel.ready = self._shared.ready
        if parcel.ready and self._announced != me.run:
            self._announced = me.run
            self._courier.hurry()
            if not me.ranks or me.ranks[0].rank == 0:
                say(f"this job is the run {self._link.url}/runs/{me.run}")


def default_name(command: list[str]) -> str:
    """That of the script, such as `train`."""
    scripts = (word for word in " ".join(command).split() if word.endswith((".py", ".sh")))
    return Path(next(scripts, command[0])).stem[:200] or "run"


def _headline(part: Part) -> object:
    return part.run_id, part.attempt, part.running_since, len(part.ranks), part.ending


class _SayOnce(logging.Handler):
    """The job's terminal is no place for a line at each try."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg not in self._said:
            self._said.add(record.msg)
            say(f"warning: {record.getMessage()}. The job goes on")
