"""Ends all of a job's processes, also those that left its session or lost their parent.

    python reaper.py MARKER FOLDER

Run so, it reads the launcher's pid, and waits for its input to close, as that does however the
watchdog dies. Then it ends the job and removes the folder. It needs only the standard library.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

PATIENCE_SECONDS = 120.0


def end_job(marker: str, roots: Iterable[int] = ()) -> set[int]:
    """Kill the roots, every process with `marker` in its environment, and their descendants.

    Returns the processes that would not go, such as one stuck in a driver.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    doomed = set(roots)
    while (doomed := _job_processes(marker.encode(), doomed)) and time.monotonic() < deadline:
        # Stopped first, so that none reports another's death as an error of its own.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        time.sleep(0.02)
    return doomed


def _job_processes(marker: bytes, roots: set[int]) -> set[int]:
    children = defaultdict(list)
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            os.kill(pid, 0)  # Not another user's.
            state, parent, *rest = (
                Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            )
            threads = int(rest[15])
            if state in b"ZX" and threads <= 1:
                continue
            children[int(parent)].append(pid)
            if pid in roots or marker in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                found.append(pid)
    for pid in found:
        found.extend(children.pop(pid, []))
    return set(found) - {os.getpid()}


if __name__ == "__main__":
    for ignored in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(ignored, signal.SIG_IGN)  # Slurm signals every process of a step.
    end_job(sys.argv[1], map(int, sys.stdin.read().split()))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
