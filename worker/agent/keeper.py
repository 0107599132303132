"""The process between the agent and a job, which sees that none of the job outlives either.

    python keeper.py JOB_FOLDER COMMAND...

It ends the job when the command exits, when a byte arrives on standard input, or when that
closes, as it does however the agent dies. As a subreaper it inherits every orphan of the job,
daemons included, and it exits, with the command's status, only when the last one is gone.
It runs as a file, with the standard library alone.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.05


def keep(folder: str, command: list[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, the job does not inherit this.
    launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    status = None
    agent_died = False
    while status is None:
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            agent_died = not os.read(sys.stdin.fileno(), 1)
            break
        status = _reap().get(launcher.pid)
    _end_descendants()
    if agent_died:
        shutil.rmtree(folder, ignore_errors=True)
    if status is None:
        return 128 + signal.SIGKILL
    return status if status >= 0 else 128 - status


def _reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _end_descendants() -> None:
    """Kill a generation at a time: the children of each become this process's own."""
    while children := _children():
        for pid in children:
            with suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS / 2)
        _reap()


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            _state, parent, *_ = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(pid))
    return children


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2:]))
