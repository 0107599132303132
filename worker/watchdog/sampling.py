"""Samples one process: its stacks a few times, and its movement meanwhile."""

import contextlib
import os
import threading
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from stagewatch.diagnosis.evidence import Process, Thread

from .frames import without_probe
from .processes import describe_process, is_python, process_state, thread_is_running, usage
from .stacks import Dump, NoStacks, faulthandler_dump, py_spy_dump

SAMPLES = 3
SAMPLE_INTERVAL = 0.35
DUMP_SECONDS = 8.0


@dataclass
class Subject:
    """A process to sample, and what its probe knows of it."""

    process: psutil.Process
    dumps: Path | None = None
    """Where its faulthandler writes. A rank shares the file, and the lock, with its children."""
    dumps_lock: threading.Lock = field(default_factory=threading.Lock)
    turn: AbstractContextManager[object] = field(default_factory=contextlib.nullcontext)
    """Held while py-spy runs, so that hundreds of children do not start as many at once."""
    threads: dict[int, tuple[int, str | None]] = field(default_factory=dict)
    """The kernel's id and the name, by Python's identifier."""


def sample(subject: Subject, deadline: float, include_locals: bool) -> Process:
    process = subject.process
    before = usage(process)
    samples: list[list[Thread]] = []
    error = None
    for index in range(SAMPLES):
        time.sleep(SAMPLE_INTERVAL if index else 0)
        left = deadline - time.monotonic()
        if left <= 0 or not is_python(process):
            continue
        try:
            with subject.turn:
                dump = _spy_on(process, min(left, DUMP_SECONDS) / 2, include_locals)
        except NoStacks as failure:
            dump = _fall_back(subject)
            error = f"{failure}; faulthandler gave the stacks" if dump else str(failure)
        if dump:
            samples.append(threads_of(dump, subject))
    described = describe_process(process, before)
    described.samples, described.stack_error = samples, error
    if error and "faulthandler" in error:
        described.io_bytes = None  # Writing the stacks was most of it.
    return described


def _spy_on(process: psutil.Process, timeout: float, include_locals: bool) -> Dump:
    """Read a process without pausing it, unless its frames change too fast for that."""
    dump = partial(py_spy_dump, process.pid, timeout, locals_=include_locals)
    try:
        return dump("--nonblocking")
    except NoStacks:
        if process_state(process) not in ("running", "sleeping"):
            raise
        return dump()


def _fall_back(subject: Subject) -> Dump:
    if subject.dumps is None or process_state(subject.process) in ("stopped", "exited"):
        return {}
    with subject.dumps_lock:
        return faulthandler_dump(subject.process.pid, subject.dumps)


def threads_of(dump: Dump, subject: Subject) -> list[Thread]:
    """Identify a dump's threads, and leave out the probe's own."""
    pid = subject.process.pid
    threads = []
    for ident, thread in dump.items():
        if ident in subject.threads:
            thread.id, name = subject.threads[ident]
            thread.name = thread.name or name
        _make_paths_absolute(thread, subject.process)
        thread.frames = without_probe(thread.frames)
        if any(not frame.native for frame in thread.frames):
            threads.append(thread)
    # Both tools list the oldest thread last. After a fork it still carries the parent's id.
    if threads and not any(thread.id == pid for thread in threads):
        threads[-1].id = pid
    for thread in threads:
        thread.main = thread.id == pid
        if thread.id and (running := thread_is_running(pid, thread.id)) is not None:
            thread.active = running
    return sorted(threads, key=lambda thread: not thread.main)


def _make_paths_absolute(thread: Thread, process: psutil.Process) -> None:
    for frame in thread.frames:
        if not (frame.native or frame.file.startswith(("/", "<"))):
            with contextlib.suppress(psutil.Error):
                frame.file = os.path.normpath(os.path.join(process.cwd(), frame.file))
