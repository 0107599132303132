"""Tells the rank that failed first from those that it took down."""

import math
import re
import signal
from collections.abc import Callable
from itertools import takewhile

from stagewatch.diagnosis.evidence import Death
from stagewatch.diagnosis.hardware import host_fault
from stagewatch.protocol.ranks import Crash

from ..probe.layout import DONE, QUEUED
from .history import has_failed
from .probed import Probed, whole

CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport|Gloo connectFullMesh"
    r"|DistNetworkError|DistStoreError|SignalException|remote process exited|ncclRemoteError"
    r"|communicator was aborted|Watchdog caught collective operation timeout"
    r"|Application timeout caused pair closure|failed to pass monitoredBarrier"
)
TIMEOUT = re.compile(r"Timed out|operation timeout|Application timeout|pass monitoredBarrier")
LAUNCHER_SIGNALS = (-signal.SIGTERM, -signal.SIGINT)
LAUNCHER_GRACE_SECONDS = 10.0
"""Launchers send SIGKILL some time after SIGTERM. A SIGKILL this long after a failure is that."""

LogTail = Callable[[int], list[str]] | None


def first_crash(probes: list[Probed], host: str, log_tail: LogTail) -> Crash | None:
    endings = _endings(probes, host, log_tail).values()
    in_order = sorted(endings, key=lambda end: (not host_fault(end[1]), end[1].secondary, end[0]))
    return in_order[0][1] if in_order else None


def deaths(probes: list[Probed], log_tail: LogTail) -> dict[Probed, Death]:
    """Of the ranks that have ended badly, or are about to."""
    found = {p: _unreported_death(p) for p in probes if not (p.alive or p.read("exit"))}
    for probed, (time, crash) in _endings(probes, "", log_tail).items():
        found[probed] = _death(probed, time, crash)
    return found


def _unreported_death(probed: Probed) -> Death:
    """A launcher that is not written in Python, such as srun, leaves no exit code."""
    if fatal := _fatal_stacks(probed):
        return "communication" if "Aborted" in fatal.partition("\n")[0] else "own"
    return "ended"


def _fatal_stacks(probed: Probed) -> str:
    path = probed.file("fatal")
    return path.read_text(errors="replace") if path.exists() else ""


def _death(probed: Probed, time: float, crash: Crash) -> Death:
    """A back end that gives up aborts the process, and writes why to no stream of Python's."""
    latest = takewhile(lambda record: record.state not in (DONE, QUEUED), probed.records()[::-1])
    in_call = any(map(has_failed, latest))
    signalled = crash.summary.startswith("killed by") or "SignalException" in crash.summary
    aborted = crash.summary == _describe_exit(-signal.SIGABRT)
    if not (in_call or aborted or (crash.secondary and not signalled)):
        return "ended" if crash.secondary else "own"
    limits = [note["timeout"] for note in probed.notes("group") if note["timeout"]]
    waited = time - probed.header.progress >= min(limits, default=math.inf) / 2
    return "timeout" if waited or TIMEOUT.search(crash.traceback or "") else "communication"


def _endings(
    probes: list[Probed], host: str, log_tail: LogTail
) -> dict[Probed, tuple[float, Crash]]:
    endings = {probed: ending for probed in probes if (ending := _ending(probed, host, log_tail))}
    first = min((time for time, _ in endings.values()), default=0.0)
    for time, crash in endings.values():
        if crash.summary.startswith("killed by SIGKILL") and time > first + LAUNCHER_GRACE_SECONDS:
            crash.secondary = True
    return endings


def _ending(probed: Probed, host: str, log_tail: LogTail) -> tuple[float, Crash] | None:
    ended = probed.read("exit")
    code = ended["code"] if ended else None
    crash = Crash(rank=probed.rank, host=host, summary="", step=whole(probed.header.step))
    if code == 0:
        return None
    if raised := probed.read("raised") or (probed.read("last") if code == 1 else None):
        crash.summary, crash.traceback = raised["summary"], raised["traceback"]
        crash.secondary = bool(CONSEQUENCE.search(crash.summary))
        return raised["time"], crash
    if ended is None or code is None:
        return None
    log = "\n".join((log_tail(probed.rank) if log_tail else None) or probed.output())
    crash.summary = _describe_exit(code)
    crash.traceback = "\n".join(filter(None, [log, _fatal_stacks(probed)])) or None
    # NCCL's watchdog aborts the ranks that waited in vain, and a script may catch and exit.
    gave_up = (code > 0 or code == -signal.SIGABRT) and CONSEQUENCE.search(log)
    crash.secondary = code in LAUNCHER_SIGNALS or bool(gave_up and "enforce fail" not in log)
    return ended["time"], crash


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with status {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"
