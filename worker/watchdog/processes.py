"""What the kernel tells of a process, without disturbing it."""

import contextlib
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from stagewatch.diagnosis.evidence import Process
from stagewatch.redaction import redact_command

ProcessState = Literal["running", "sleeping", "disk_sleep", "stopped", "exited", "unknown"]

_STATES: dict[str, ProcessState] = {
    psutil.STATUS_RUNNING: "running",
    psutil.STATUS_SLEEPING: "sleeping",
    psutil.STATUS_DISK_SLEEP: "disk_sleep",
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
    psutil.STATUS_ZOMBIE: "exited",
    psutil.STATUS_DEAD: "exited",
}
_READ_CALL = {"x86_64": "0", "aarch64": "63", "ppc64le": "3"}.get(platform.machine())
_EXIT_CODE_FIELD = 49
"""In /proc/PID/stat, counted from the state."""
MAX_COMMAND = 2000


def process_state(process: psutil.Process | None) -> ProcessState:
    try:
        if process is None or not process.is_running():
            return "exited"
        status = process.status()
    except psutil.NoSuchProcess:
        return "exited"
    except psutil.Error:
        return "unknown"
    if status == psutil.STATUS_TRACING_STOP and _paused_by_py_spy(process.pid):
        return "unknown"
    return _STATES.get(status, "unknown")


def _paused_by_py_spy(pid: int) -> bool:
    tracer = status_field(pid, "TracerPid")
    return tracer in ("", "0") or proc_text(tracer, "comm") in ("py-spy", "")


def status_field(pid: int, name: str) -> str:
    match = re.search(rf"^{name}:\s*(.*)$", proc_text(pid, "status"), re.MULTILINE)
    return match[1] if match else ""


def open_files(pid: int) -> Iterator[str]:
    """Sockets too, as `socket:[INODE]`."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                yield os.readlink(entry)


def thread_is_running(pid: int, thread: int) -> bool | None:
    state = proc_text(pid, f"task/{thread}/stat").rpartition(")")[2].split()
    return state[0] == "R" if state else None


def is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        programs = [*process.cmdline()[:1], process.name()]
        # A process may rename itself, and where ptrace is denied so is the name of its program.
        return any("python" in Path(p).name for p in programs) or "python" in process.exe()
    return False


def descendants(process: psutil.Process | None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True) if process else []
    return []


def environment_of(process: psutil.Process | None) -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        return process.environ() if process else {}
    return {}


class Usage(NamedTuple):
    time: float
    cpu_seconds: float
    io_bytes: int | None


def usage(process: psutil.Process) -> Usage | None:
    try:
        cpu = process.cpu_times()
    except psutil.Error:
        return None
    moved = re.findall(r"^[rw]char: (\d+)$", proc_text(process.pid, "io"), re.MULTILINE)
    return Usage(time.monotonic(), cpu.user + cpu.system, sum(map(int, moved)) if moved else None)


def describe_process(process: psutil.Process, before: Usage | None) -> Process:
    """All but the stacks. Movement is measured since `before`."""
    described = Process(pid=process.pid, state=process_state(process))
    with contextlib.suppress(psutil.Error):
        described.parent = process.ppid()
        described.command = redact_command(process.cmdline())[:MAX_COMMAND]
    if before and (after := usage(process)):
        cpu_seconds = after.cpu_seconds - before.cpu_seconds
        described.cpu_share = round(cpu_seconds / (after.time - before.time), 3)
        if after.io_bytes is not None and before.io_bytes is not None:
            described.io_bytes = after.io_bytes - before.io_bytes
    if described.state == "exited":
        described.exit_code = _zombie_exit_code(process.pid)
    described.kernel_wait = proc_text(process.pid, "wchan").strip("0") or None
    # Only the main thread: a background thread that listens to the terminal holds nobody up.
    described.reads_stdin = proc_text(process.pid, "syscall").split()[:2] == [_READ_CALL, "0x0"]
    return described


def _zombie_exit_code(pid: int) -> int | None:
    fields = proc_text(pid, "stat").rpartition(")")[2].split()
    if fields[:1] != ["Z"] or len(fields) <= _EXIT_CODE_FIELD:
        return None
    return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))


def command_of(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def proc_text(pid: int | str, name: str) -> str:
    try:
        return Path("/proc", str(pid), name).read_text(errors="replace").strip()
    except OSError:
        return ""
