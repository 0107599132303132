"""Runs a command under guard, again if asked to, in step with the job's other nodes."""

import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stagewatch.config.spec import WatchdogSpec
from stagewatch.errors import StagewatchError
from stagewatch.protocol.external import Ending
from stagewatch.protocol.ranks import Crash
from stagewatch.protocol.worker import Record
from stagewatch.restarts import Decision, Signature, decide

from ..watchdog.background import in_background
from ..watchdog.host import host_name
from ..watchdog.ptrace import ptrace_problem
from .guard import Guard
from .launch import Launch
from .node_group import LOST_SECONDS, NodeGroup
from .node_status import Outcome
from .onlooker import Onlooker
from .own_checkpoints import checkpoints_of, choose_aloud
from .report_folder import ReportFolder, say
from .signals import SignalRelay
from .slowdowns import Slowdowns

HUNG = 124
CANCELLED = 128 + signal.SIGTERM
TICK_SECONDS = 0.5
FREEZE_SECONDS = 3.0
FOLDER_SECONDS = 300.0
"""How long a restart waits for a report folder that is away."""
FAILED_PEER_SECONDS = 5.0
"""How long ranks get to print their own errors, once another node's part has failed."""


@dataclass(frozen=True)
class Options:
    command: list[str]
    limits: WatchdogSpec
    restarts: int
    checkpoints: str | None
    server: bool
    name: str | None


def run_guarded(options: Options, reports: ReportFolder) -> int:
    """The exit status for `watch`. Call it on the main thread."""
    relay = SignalRelay()
    checked = in_background(_check_ptrace)
    status = in_background(_Attempts(options, reports, relay).run)
    relay.relay_until(status)
    checked.exception()
    reports.close()
    return status.result()


class _Attempts:
    def __init__(self, options: Options, reports: ReportFolder, relay: SignalRelay) -> None:
        self._options = options
        self._reports = reports
        self._relay = relay
        self._group = NodeGroup(reports.path, host_name())
        self._faults: set[str] = set()
        self._signature: Signature | None = None
        self._earlier: list[Signature] = []
        self._checkpoints = checkpoints_of(options.checkpoints, reports.path)
        self._crash: Crash | None = None
        self._onlooker = _onlooker(options, self._group)
        reports.also_to = self._onlooker.report

    def run(self) -> int:
        me = self._group.me
        try:
            while True:
                self._onlooker.begin()
                try:
                    status = self._attempt()
                except StagewatchError as error:
                    self._tell_end(2, restarts=False, note=str(error))
                    raise
                restart, why = self._decide()
                given_up = status and self._options.restarts and not (restart or self._stopped)
                if given_up:
                    say(f"not starting the job again: {why}")
                restart = restart and self._all_will_restart()
                self._tell_end(status, restarts=restart, note=why if restart or given_up else "")
                if not restart:
                    return status
                say(f"starting the job again ({why})")
                self._earlier += filter(None, [self._signature])
                self._signature = self._crash = None
                me.attempt += 1
                me.ranks, me.stalled_seconds, me.outcome, me.ended = [], None, None, False
        finally:
            self._group.leave()
            self._onlooker.close()

    @property
    def _stopped(self) -> bool:
        return bool(self._relay.ending) or self._onlooker.cancelled

    def _tell_end(self, status: int, *, restarts: bool, note: str) -> None:
        if status and (number := self._relay.ending):
            note = f"watch got {signal.Signals(number).name}"
        ending = Ending(
            time=time.time(),
            result=self._group.me.outcome or "failed",
            restarts=restarts,
            note=note,
            nodes=1 + len(self._group.in_attempt()),
        )
        self._onlooker.end(ending, status, self._crash)

    def _attempt(self) -> int:
        command, limits, me = self._options.command, self._options.limits, self._group.me
        if self._relay.ending:
            return 128 + self._relay.ending
        if checkpoints := self._checkpoints:
            self._onlooker.record(choose_aloud(checkpoints))
        chosen = checkpoints.chosen if checkpoints else None
        launch = Launch(command, limits, me.attempt, self._relay, chosen, self._onlooker)
        me.outcome, status = self._follow(launch)
        if me.outcome == "hung":
            launch.node.freeze()
            self._wait_for_peers_to_freeze()
        self._group.exchange()
        launch.close()
        if checkpoints:
            ranks = launch.node.rank_table
            self._keep(partial(checkpoints.last_look, ranks, succeeded=not status))
        me.ended = True
        return status

    def _wait_for_peers_to_freeze(self) -> None:
        """Else their ranks would bury the report under errors about closed connections."""
        deadline = time.monotonic() + FREEZE_SECONDS
        while self._group.running() and time.monotonic() < deadline:
            self._group.exchange()
            time.sleep(0.1)

    def _follow(self, launch: Launch) -> tuple[Outcome, int]:
        guard = Guard(launch.node, self._group, self._reports, self._options.limits)
        slowdowns = Slowdowns(launch.node, self._group, self._reports)
        give_up: float | None = None
        while (status := launch.wait(TICK_SECONDS)) is None:
            if self._checkpoints:
                self._keep(partial(self._checkpoints.look, launch.node.rank_table))
            if self._despite_faults(guard.look) and self._options.limits.on_hang != "report":
                say(f"ending the hung job; its report is in {self._reports.path}")
                self._signature = Signature.of_hang(guard.report)
                return "hung", HUNG
            self._despite_faults(lambda: self._onlooker.judge(slowdowns.look()))
            self._onlooker.look()
            if self._onlooker.cancelled:
                say("ending the job: its run has been cancelled")
                return "failed", CANCELLED
            if self._group.peer_has_failed() and self._decide().restart and not self._relay.ending:
                give_up = give_up or time.monotonic() + FAILED_PEER_SECONDS
                if time.monotonic() > give_up:
                    say("the job has failed on another node; ending it here")
                    return "failed", 1
        self._despite_faults(partial(guard.finish, succeeded=status == 0))
        if status and not self._relay.ending:
            explained = bool(self._despite_faults(guard.explain_death))
            self._despite_faults(lambda: self._note(launch.node.first_crash(), explained))
        return "failed" if status else "succeeded", status

    def _keep(self, find: Callable[[], list[Record]]) -> None:
        self._despite_faults(lambda: self._onlooker.record(find()))

    def _despite_faults(self, work: Callable[[], object]) -> object:
        """A fault of the watchdog must never take the job down."""
        try:
            return work()
        except Exception as error:
            if repr(error) not in self._faults:
                self._faults.add(repr(error))
                say(f"warning: the watchdog failed; the job goes on\n{traceback.format_exc()}")
            return None

    def _note(self, crash: Crash | None, explained: bool) -> None:
        self._signature, self._crash = Signature.of_crash(crash), crash
        if crash and explained:
            crash.secondary = True
        if crash and not crash.secondary:
            say(f"rank {crash.rank} failed first: {crash.summary}")

    def _decide(self) -> Decision:
        made, limit = self._group.me.attempt - 1, self._options.restarts
        return decide(self._signature, self._earlier, made, limit, "--restarts")

    def _all_will_restart(self) -> bool:
        """Wait until the attempt has ended on every node. A node that succeeded waits too."""
        group, me = self._group, self._group.me
        in_touch = time.monotonic()
        latecomers_due = in_touch + LOST_SECONDS
        while not self._stopped:
            group.exchange()
            in_touch = in_touch if group.trouble else time.monotonic()
            if time.monotonic() > in_touch + FOLDER_SECONDS:
                say(f"not starting the job again: {group.trouble}")
                return False
            peers = group.peers()
            if any(peer.attempt > me.attempt for peer in peers):
                return True
            failed = any(member.outcome in ("failed", "hung") for member in (me, *peers))
            if gone := [peer for peer in peers if group.is_gone(peer)]:
                if failed:
                    say(f"not starting the job again: the watch on {gone[0].host} is gone")
                return False
            complete = me.whole_job or group.has_met_everyone() or time.monotonic() > latecomers_due
            if complete and all(peer.ended and peer.attempt == me.attempt for peer in peers):
                return failed
            time.sleep(TICK_SECONDS / 2)
        return False


def _onlooker(options: Options, group: NodeGroup) -> Onlooker:
    if not options.server:
        return Onlooker()
    from .external_run import ExternalRun

    try:
        return ExternalRun(group, options.name, options.command, options.limits, options.restarts)
    except (StagewatchError, OSError) as error:
        say(f"warning: the job runs without the server: {error}")
        return Onlooker()


def _check_ptrace() -> None:
    if problem := ptrace_problem():
        say(f"warning: {problem}")
