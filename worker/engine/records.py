"""The file through which a rank reports to the agent."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from stagewatch.protocol.job import RECORDS_FOLDER, JobRecord, Metrics, Notice

logger = logging.getLogger(__name__)


class Records:
    """Appends records in order, from any thread. What a full disk refuses is written later."""

    def __init__(self, job_folder: Path, rank: int) -> None:
        folder = job_folder / RECORDS_FOLDER
        folder.mkdir(exist_ok=True)
        self._file = (folder / f"rank-{rank}.jsonl").open("ab", buffering=0)
        self._speaks_for_all = rank == 0
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._unsaved: list[str] = []

    def close(self) -> None:
        self._file.close()

    def write(self, record: JobRecord) -> None:
        with self._lock, suppress(OSError):
            self._unwritten += record.model_dump_json().encode() + b"\n"
            while self._unwritten:
                del self._unwritten[: self._file.write(bytes(self._unwritten))]

    def announce(self, record: JobRecord, line: str) -> None:
        """Record and log, once, something that every rank knows."""
        if self._speaks_for_all:
            self.write(record)
            logger.info(line)

    def metrics(self, step: int, values: dict[str, float], line: str) -> None:
        metrics = Metrics(step=step, time=time.time(), values=values)
        self.announce(metrics, line)
        if self._speaks_for_all:
            self.keep_unsaved([metrics.model_dump_json()])

    def keep_unsaved(self, lines: list[str]) -> None:
        with self._lock:
            self._unsaved += lines

    def unsaved(self) -> list[str]:
        """The metrics that `save_metrics` has yet to write."""
        with self._lock:
            return self._unsaved.copy()

    def save_metrics(self, path: Path) -> None:
        """Keep a copy with the checkpoints, for a service that never got the first or lost it."""
        lines = self.unsaved()
        with path.open("a", encoding="utf-8") as file:
            print("", *lines, sep="\n", file=file)  # A full disk may have left half a line.
        with self._lock:
            del self._unsaved[: len(lines)]

    def inform(self, kind: str, message: str, **data: object) -> None:
        self.announce(Notice(kind=kind, level="info", message=message, data=data), message)

    def warn(self, kind: str, message: str, **data: object) -> None:
        self.announce(Notice(kind=kind, message=message, data=data), f"warning: {message}")
