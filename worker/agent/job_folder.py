"""An attempt's private folder on this node, through which the agent and the job talk."""

import fcntl
import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from stagewatch.protocol.job import JOB_FILE, RECORDS_FOLDER
from stagewatch.stopping import LISTENING_FILE, STOP_FILE, STOPPING_FILE

from ..watchdog import install
from ..watchdog.keeper import end_job, job_processes
from .torchrun import TERMINATED_FILE
from .withholding import Withholding

PREFIX = "stagewatch-attempt-"
LAUNCH_FILE = "launch.sh"
HOLDER_FILE = "holder.json"
CLEARING_SECONDS = 2
MEMORY_NEEDED = 32 << 20


class JobFolder:
    def __init__(self) -> None:
        self.path = install.make_job_folder(PREFIX, MEMORY_NEEDED)
        self._lock = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.job = self.path / JOB_FILE
        self.stop = self.path / STOP_FILE
        self.listening = self.path / LISTENING_FILE
        self.stopping = self.path / STOPPING_FILE
        self.terminated = self.path / TERMINATED_FILE
        self.launch = self.path / LAUNCH_FILE
        self.launched = self.path / "launched"
        """Made once a script's setup lines have run."""
        self.problem = self.path / "problem"
        """Says why the launch could not go on."""
        self.records = self.path / RECORDS_FOLDER
        self.watch = self.path / "watch"
        self.pipes = self.path / "output"
        for folder in (self.records, self.watch, self.pipes):
            folder.mkdir()

    def pipe(self, rank: int | None) -> Path:
        return self.pipes / ("launcher" if rank is None else str(rank))

    def note_holder(self, worker: str, slots: list[int], keeper: int) -> None:
        """For the next agent, should this one die."""
        with suppress(OSError):
            (self.path / HOLDER_FILE).write_text(json.dumps([worker, slots, keeper]))

    def ask_to_stop(self, request: int | None) -> None:
        """Without a number, the stop cannot wait. An empty file needs no room."""
        draft = self.stop.with_suffix(".new")
        with suppress(OSError):
            draft.write_text(str(request or ""))
        draft.replace(self.stop)

    def release(self, *, remove: bool) -> None:
        if remove:
            shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def clear_abandoned(worker: str, withholding: Withholding) -> None:
    """End the jobs of dead agents, whose keepers may have died with them or be waiting in vain."""
    pattern = f"{PREFIX}*/{LAUNCH_FILE}"  # It is written after the lock.
    for path in (*install.IN_MEMORY.glob(pattern), *Path(tempfile.gettempdir()).glob(pattern)):
        with suppress(OSError), ExitStack() as stack:
            folder = os.open(path.parent, os.O_RDONLY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            if os.fstat(folder).st_uid == os.getuid():
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _clear(path.parent, worker, withholding)


def _clear(folder: Path, worker: str, withholding: Withholding) -> None:
    holder, slots, keeper = None, [], None
    with suppress(OSError, ValueError):
        holder, slots, keeper = json.loads((folder / HOLDER_FILE).read_text())
    if keeper not in job_processes(folder, None):
        keeper = None  # The pid may be another process's by now.
    elif holder != worker:
        return  # Its keeper sees to it.
    if not (survivors := end_job(folder, keeper, None, CLEARING_SECONDS)):
        shutil.rmtree(folder)
    elif holder == worker:
        withholding.add(slots, survivors)
