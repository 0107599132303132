"""Reads the files of one rank's probe. All but `ask` work when the rank is frozen or dead."""

import contextlib
import json
import math
import mmap
import os
from pathlib import Path
from typing import Any

import psutil

from ..probe import layout
from ..probe.layout import RECORD, RING_SLOTS, Header, Mark, Record
from ..probe.splits import SplitRing, Splits
from .processes import ProcessState, process_state

LOG_LINES = 30
LOG_BYTES = 16384


class Probed:
    def __init__(self, ring: Path) -> None:
        self.pid = int(ring.stem)
        self._ring = ring
        with ring.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), layout.FILE_SIZE, access=mmap.ACCESS_READ)
        self._notes: list[dict[str, Any]] = []
        self._notes_read = 0
        self.process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(self.pid)
        self.header = self._read_header()
        self.state: ProcessState = "unknown"
        self.refresh()

    def refresh(self) -> None:
        if self.state != "exited":
            self.state = process_state(self.process)
            self.header = self._read_header()

    @property
    def rank(self) -> int:
        return int(self.header.rank)

    @property
    def alive(self) -> bool:
        return self.state != "exited"

    @property
    def joined(self) -> layout.Joined:
        return layout.JOINED[int(self.header.joined)]

    @property
    def blocked(self) -> bool:
        return self.alive and not math.isnan(self.header.blocked_since)

    @property
    def destroying(self) -> bool:
        return self.header.destroying == 1

    @property
    def exiting(self) -> bool:
        """Its script has ended, and has left no thread that goes on training."""
        ended = self.header.calls_at_exit
        done = self.joined == "left" or (self.joined == "yes" and ended == self.header.calls)
        return done and not math.isnan(ended)

    @property
    def launched_as(self) -> int | None:
        given = self.note(0)["RANK"] or ""
        return int(given) if given.isdecimal() else None

    @property
    def phase(self) -> str | None:
        text = self._memory[layout.PHASE_AT : layout.PHASE_AT + layout.PHASE_SIZE]
        return text.rstrip(b"\0").decode(errors="replace") or None

    def file(self, kind: str) -> Path:
        return self._ring.with_suffix(f".{kind}")

    def read(self, kind: str) -> dict[str, Any] | None:
        try:
            content: dict[str, Any] = json.loads(self.file(kind).read_bytes())
        except FileNotFoundError:
            return None
        return content

    def remove_files(self) -> None:
        """They are in memory, and a script may start any number of processes."""
        for path in self._ring.parent.glob(f"{self.pid}.*"):
            if path.stem == self._ring.stem:
                path.unlink(missing_ok=True)

    def ask(self, what: bytes = layout.ASK_ALL) -> None:
        """Ask for a fresh `answer` file, or for a sample of the device."""
        if what == layout.ASK_ALL:
            self.file("answer").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            pipe = os.open(self.file("ask"), os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, what)
            finally:
                os.close(pipe)

    def note(self, number: int) -> dict[str, Any]:
        if number >= len(self._notes):
            self._read_notes()
        return self._notes[number]

    def notes(self, kind: str) -> list[dict[str, Any]]:
        self._read_notes()
        return [note for note in self._notes if note["kind"] == kind]

    def name(self, number: int) -> str | None:
        return None if number < 0 else str(self.note(number)["name"])

    def record(self, number: int) -> Record | None:
        """The call with this number, counted from 0, unless it has been overwritten."""
        at = layout.slot_offset(number % RING_SLOTS)
        record = Record._make(RECORD.unpack_from(self._memory, at))
        return record if record.state != layout.EMPTY and record.number == number else None

    def records(self) -> list[Record]:
        """Every call that is left, in the order of issue."""
        records = map(Record._make, RECORD.iter_unpack(self._memory[layout.RECORDS_AT :]))
        by_number = {record.number: record for record in records if record.state != layout.EMPTY}
        return [by_number[number] for number in sorted(by_number)]

    def splits(self) -> dict[tuple[int, int], Splits]:
        """Of the latest all-to-alls, by group and sequence number."""
        return dict(reversed(list(SplitRing(self._memory).newest_first())))

    def call_count(self) -> int:
        return int(self._read_header().calls)

    def marks(self) -> list[Mark]:
        marks = layout.MARK.iter_unpack(self._memory[layout.MARKS_AT : layout.COLLECTIONS_AT])
        return [Mark._make(mark) for mark in marks if mark[0]]

    def collections(self) -> list[tuple[float, float]]:
        """When the latest garbage collections started and stopped."""
        times = memoryview(self._memory[layout.COLLECTIONS_AT : layout.SPLITS_AT]).cast("d")
        pairs = zip(times[: layout.COLLECTION_SLOTS], times[layout.COLLECTION_SLOTS :], strict=True)
        return [(start, stop) for start, stop in pairs if start < stop]

    def output(self) -> list[str]:
        """The last lines that the rank's Python code wrote to its standard streams."""
        text = self.output_since(0, LOG_BYTES)[0].decode(errors="replace")
        # A progress bar redraws its line, of which only the last state was on the screen.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        return [line for line in lines if line.strip()][-LOG_LINES:]

    def output_since(self, read: int, most: int = layout.OUTPUT_SIZE // 8 * 7) -> tuple[bytes, int]:
        """What it has written after that many bytes, and how many it has now. `most` leaves room
        for what it writes meanwhile."""
        size = int(self._read_header().output_size)
        start = max(read, size - most)
        at, length = start % layout.OUTPUT_SIZE, size - start
        before_turn = min(length, layout.OUTPUT_SIZE - at)
        data = self._memory[layout.OUTPUT_AT + at : layout.OUTPUT_AT + at + before_turn]
        data += self._memory[layout.OUTPUT_AT : layout.OUTPUT_AT + length - before_turn]
        if start > read and b"\n" in data[:-1]:  # The rest of a secret would not be recognised.
            data = data[data.index(b"\n") :]
        return data, size

    def _read_header(self) -> Header:
        return Header._make(layout.HEADER.unpack_from(self._memory))

    def _read_notes(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.file("notes").open("rb") as file:
            file.seek(self._notes_read)
            for line in file.read().split(b"\n")[:-1]:  # The last may still be being written.
                self._notes.append(json.loads(line))
                self._notes_read += len(line) + 1


def whole(value: float) -> int | None:
    """A header's number, or None where it is unknown."""
    return None if math.isnan(value) else int(value)
