"""An attempt's private folder on this node, through which the agent and the job talk."""

import os
import shutil
import tempfile
from pathlib import Path

from stagewatch.protocol.job import JOB_FILE, RECORDS_FOLDER
from stagewatch.stopping import LISTENING_FILE, STOP_FILE, STOPPING_FILE

IN_MEMORY = "/dev/shm"
"""Never a network file system, and not full when the disk is."""


class JobFolder:
    def __init__(self) -> None:
        parent = IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else None
        self.path = Path(tempfile.mkdtemp(prefix="stagewatch-job-", dir=parent))
        self.job = self.path / JOB_FILE
        self.stop = self.path / STOP_FILE
        self.listening = self.path / LISTENING_FILE
        self.stopping = self.path / STOPPING_FILE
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

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
