"""The watchdog of one launch on one node."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import psutil

from stagewatch.diagnosis.evidence import NodeEvidence
from stagewatch.diagnosis.symptoms import find_symptoms
from stagewatch.protocol.job import Notice
from stagewatch.protocol.ranks import Crash, RankPulse, RankState
from stagewatch.redaction import Redactor
from stagewatch.report.wording import duration, named
from stagewatch.slowness.evidence import NodeProfile

from ..probe.layout import DONE, RING_SLOTS
from .background import in_background
from .capture import Capturer
from .channels import Channels
from .crashes import first_crash
from .exit_work import ExitWork
from .history import TRANSFERS
from .install import install_probe, probe_environment
from .job_secrets import JobSecrets
from .probed import Probed, whole
from .profiling.orders import ProfileOrders
from .profiling.pace import Pace
from .profiling.profiler import take_profile
from .rank_table import RankTable
from .stall_threshold import Situation, StallThreshold
from .wait_shares import WaitShares

UNPROBED_CHECK_SECONDS = 10.0
SILENT_START_SECONDS = 120.0


class NodeWatch:
    """Use it from one thread. `folder` must be on the node's own disk or memory."""

    def __init__(
        self,
        folder: Path,
        *,
        host: str,
        include_locals: bool = False,
        log_tail: Callable[[int], list[str]] | None = None,
        redactor: Redactor | None = None,
        builtin_trainer: bool = False,
        kill_after: float | None = None,
    ) -> None:
        self._path, self._files = install_probe(folder)
        self._host = host
        self._log_tail = log_tail
        self._builtin_trainer = builtin_trainer
        self._kill_after = kill_after
        self.rank_table = RankTable(self._files)
        self.redactor = JobSecrets(self._files, redactor or Redactor(os.environ)).redactor
        self._capturer = Capturer(self.rank_table, host, include_locals, log_tail, self.redactor())
        self._threshold = StallThreshold()
        self._exit_work = ExitWork()
        self._wait_shares = WaitShares()
        self._pace = Pace()
        self.profile_orders = ProfileOrders(self.profile)
        self._channels: dict[Probed, Channels] = {}
        self._read: dict[Probed, int] = {}
        self._last_of_main: dict[Probed, int] = {}
        self._pulses: list[RankPulse] = []
        self._warned: set[str] = set()
        self._unprobed: set[int] = set()
        self._unprobed_checked = time.monotonic()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """`base`, with what loads the probe."""
        return probe_environment(base, self._path, self._files)

    def attach(self, launcher_pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rank_table.launcher = psutil.Process(launcher_pid)

    def pulse(self) -> list[RankPulse]:
        """Look at the ranks. Call it about twice a second."""
        self.rank_table.refresh()
        now, ranks = time.monotonic(), self.rank_table.ranks
        for kept in (self._channels, self._read, self._last_of_main):
            for gone in kept.keys() - self.rank_table.probed:  # Each holds its ring mapped.
                del kept[gone]
        for probed in ranks.values():
            self._read_new_calls(probed)
        self._wait_shares.observe(now, ranks)
        self._pace.observe(now, sum(probed.header.calls for probed in ranks.values()))
        finishing = self._finishing()
        # Ranks that die in a stall work a little as they go, which is no recovery.
        dying = self.stalled_seconds() and any(p.file("raised").exists() for p in finishing)
        self._exit_work.look([] if dying else finishing)
        progress = self._last_progress()
        self._threshold.observe(now, progress, self._situation(now, now - progress))
        shares, steady = self._wait_shares.shares()
        self._pulses = [self._pulse(p, now, shares.get(rank), steady) for rank, p in ranks.items()]
        return [self._without_local_channels(pulse) for pulse in self._pulses]

    def stalled_seconds(self) -> float | None:
        """The time without progress at the last pulse, if that is unusual for this job."""
        return self._threshold.stalled_seconds()

    def capture(self) -> NodeEvidence:
        self.pulse()
        evidence = self._capturer.capture(self._threshold.stalled_since())
        self._exit_work.look(self._finishing(), counts=False)  # They have worked to answer.
        return self.redactor().scrub(evidence)

    def profile(self, seconds: float) -> Future[NodeProfile]:
        """How the ranks spend the next seconds."""
        rings = [probed.file("ring") for probed in self.rank_table.ranks.values() if probed.alive]
        redactor = self.redactor()
        return in_background(lambda: redactor.scrub(take_profile(rings, self._host, seconds)))

    def first_crash(self) -> Crash | None:
        self.rank_table.refresh()
        crash = first_crash(self.rank_table.probed, self._host, self._log_tail)
        if crash:
            crash.gpus = self._capturer.gpus()
        return crash and self.redactor().scrub(crash)

    def warnings(self) -> list[Notice]:
        """Those that are new since the last call."""
        found = [*find_symptoms(self._pulses), *self._probe_warnings(), *self._timeout_warnings()]
        new = {n.data["key"]: n for n in found if n.data["key"] not in self._warned}
        self._warned.update(new)
        return list(new.values())

    def freeze(self) -> None:
        """Stop the ranks, ahead of their end."""
        for probed in (*self.rank_table.ranks.values(), *self.rank_table.duplicates):
            with contextlib.suppress(psutil.Error):
                if probed.process:
                    probed.process.suspend()

    def _read_new_calls(self, probed: Probed) -> None:
        count = int(probed.header.calls)
        if probed not in self._channels:
            self._channels[probed] = Channels(probed)
        for number in range(max(self._read.get(probed, 0), count - RING_SLOTS), count):
            if (record := probed.record(number)) is None:
                continue
            if record.thread == probed.pid:
                self._last_of_main[probed] = number
            if probed.name(record.op) in TRANSFERS:
                self._channels[probed].add(record)
            else:
                self._wait_shares.arrive(probed, record, self.rank_table.ranks)
        self._read[probed] = count

    def _last_progress(self) -> float:
        ranks = self.rank_table.ranks.values()
        times = [self._exit_work.last_seen, *(probed.header.progress for probed in ranks)]
        # Threads that exchange heartbeats must not hide that the main threads are stuck.
        if not any(map(self._main_thread_may_wait, ranks)):
            times += [probed.header.chatter for probed in ranks]
        return max(times)

    def _finishing(self) -> list[Probed]:
        """The living ranks, if all have finished training."""
        living = [probed for probed in self.rank_table.ranks.values() if probed.alive]
        return living if all(p.exiting or p.joined == "left" for p in living) else []

    def _main_thread_may_wait(self, probed: Probed) -> bool:
        """On NCCL and in DDP's reducer, all that shows is a call not known to be complete."""
        last = probed.record(self._last_of_main[probed]) if probed in self._last_of_main else None
        return probed.blocked or (last is not None and last.state != DONE)

    def _situation(self, now: float, silence: float) -> Situation | None:
        living = [probed for probed in self.rank_table.ranks.values() if probed.alive]
        if not living or self.rank_table.ambiguous:
            return None
        if any(probed.state == "stopped" for probed in living) or all(p.blocked for p in living):
            return "stuck"
        if any(probed.header.patience_until > now for probed in living):
            return None
        stepping = self._builtin_trainer or any(not math.isnan(p.header.step) for p in living)
        if not (stepping or all(probed.header.recording for probed in living)):
            return None  # The job may be working, with nothing to show for it.
        if self._finishing():
            return "exiting"
        states = {probed.joined for probed in living}
        if states == {"no"} and not any(probed.header.step > 0 for probed in living):
            # Ranks on other nodes may be waiting for these to join.
            alone = (self.rank_table.world_size or 0) <= len(self.rank_table.ranks)
            return None if alone and silence < SILENT_START_SECONDS else "starting"
        return "starting" if "joining" in states else "working"

    def _pulse(self, probed: Probed, now: float, share: float | None, steady: bool) -> RankPulse:
        header = probed.header
        return RankPulse(
            rank=probed.rank,
            pid=probed.pid,
            state=_rank_state(probed),
            stage=whole(header.stage),
            step=whole(header.step),
            phase=probed.phase,
            seconds_since_progress=round(max(0.0, now - max(header.progress, header.chatter)), 3),
            waiting_share=share,
            steady=steady,
            pace=self._pace.ratio,
            channels=self._channels[probed].ends() if header.recording else [],
        )

    def _without_local_channels(self, pulse: RankPulse) -> RankPulse:
        local = self.rank_table.ranks.keys()
        remote = [end for end in pulse.channels if not {end.sender, end.receiver} <= local]
        return pulse.model_copy(update={"channels": remote})

    def _probe_warnings(self) -> Iterator[Notice]:
        blind = "Only frozen ranks, and stalls between calls of stagewatch.log, will be noticed."
        for probed in self.rank_table.ranks.values():
            if not probed.header.recording:
                for note in probed.notes("off"):
                    yield _warning("probe_off", f"The probe is off: {note['reason']}. {blind}")
        if self.rank_table.ambiguous:
            message = "Two jobs run at once under one watchdog, so neither is guarded."
            yield _warning("two_jobs", f"{message} Give each a watchdog of its own.")
        due = time.monotonic() > self._unprobed_checked + UNPROBED_CHECK_SECONDS
        if due and not self.rank_table.ranks:
            self._unprobed_checked = time.monotonic()
            before, self._unprobed = self._unprobed, set(self.rank_table.unprobed())
            if lasting := before & self._unprobed:
                yield _warning(
                    "probe_missing",
                    f"The probe did not load in {named('rank', lasting)}, so the job is not "
                    "guarded. It comes through PYTHONPATH: add to that variable rather than "
                    "replace it, and start Python without -E, -I or -S.",
                )

    def _timeout_warnings(self) -> Iterator[Notice]:
        if self._kill_after is None or "short_timeout" in self._warned:
            return
        timeouts = [
            note["timeout"]
            for probed in self.rank_table.ranks.values()
            for note in probed.notes("group")
            if note["timeout"] and len(note["ranks"]) > 1
        ]
        if timeouts and min(timeouts) <= self._kill_after:
            yield _warning(
                "short_timeout",
                f"A process group's own timeout of {duration(min(timeouts))} would fire before "
                f"kill_after ({duration(self._kill_after)}), and blame a rank that only waits. "
                "Pass a longer timeout= to init_process_group and new_group, or lower kill_after.",
            )


def _rank_state(probed: Probed) -> RankState:
    if not probed.alive:
        return "exited"
    if probed.state == "stopped":
        return "frozen"
    if probed.joined in ("no", "joining") and not probed.header.step > 0:
        return "starting"
    return "waiting" if probed.blocked else "running"


def _warning(kind: str, message: str) -> Notice:
    return Notice(kind=kind, message=message, data={"key": kind})
