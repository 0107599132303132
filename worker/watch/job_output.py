"""What a job prints, as the lines of its run's log.

The ranks share their streams, so nothing in those says who printed a line. But each rank's probe
keeps what its Python code printed. That is filed by rank, and whatever else is in the streams, such
as the launcher's output and NCCL's warnings, is filed under no rank.
"""

import os
import re
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from stagewatch.protocol.worker import LONGEST_LOG_LINE, LogLines
from stagewatch.redaction import Redactor

from ..delivery.logs import RankLog, as_records
from ..delivery.records import GrowingFile
from ..watchdog.probed import Probed
from ..watchdog.rank_table import RankTable
from . import tee

DRAIN_SECONDS = 1.0
"""A tee ends at once, unless a process that the job has detached still holds its stream."""
REMEMBERED_LINES = 20_000
REMEMBERED_BYTES = 1 << 16
TELLING_BYTES = 8
"""A shorter piece of a line may well occur twice by chance."""
MOST_COMPARED_LINES = 2000

_LINE_END = re.compile(rb"[\r\n]")


class Stream:
    """Stands in for one of this process's streams: a terminal for a terminal, or else a pipe."""

    def __init__(self, destination: int, copy: Path) -> None:
        self._copy = GrowingFile(copy)
        self._unfinished = b""
        if os.isatty(destination):
            source, self.descriptor = os.openpty()
            modes = termios.tcgetattr(destination)
            modes[1] &= ~termios.OPOST  # The real terminal does that, once.
            termios.tcsetattr(self.descriptor, termios.TCSANOW, modes)
            termios.tcsetwinsize(self.descriptor, termios.tcgetwinsize(destination))
        else:
            source, self.descriptor = os.pipe()
        try:
            self._tee = subprocess.Popen(
                [sys.executable, "-I", "-S", tee.__file__, str(source), "1", str(copy)],
                stdin=subprocess.DEVNULL,
                stdout=destination,
                stderr=subprocess.DEVNULL,
                pass_fds=[source],
                start_new_session=True,
            )
        finally:
            os.close(source)

    def drain(self) -> None:
        os.close(self.descriptor)
        with suppress(subprocess.TimeoutExpired):
            self._tee.wait(DRAIN_SECONDS)

    def new_lines(self, last: bool) -> list[bytes]:
        """As a terminal would be left showing them."""
        *lines, rest = (self._unfinished + self._copy.new_bytes()).split(b"\n")
        self._unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        if last or len(self._unfinished) > 2 * LONGEST_LOG_LINE:
            lines, self._unfinished = [*lines, *filter(None, [self._unfinished])], b""
        return [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]


class Echoes:
    """Knows the lines of a stream that the ranks have told of themselves."""

    def __init__(self) -> None:
        self._lines: dict[bytes, None] = {}
        self._text = b""

    def expect(self, printed: bytes) -> None:
        for line in _LINE_END.split(printed):
            self._lines.pop(line, None)
            self._lines[line] = None
        for line in list(islice(self._lines, max(0, len(self._lines) - REMEMBERED_LINES))):
            del self._lines[line]
        self._text = (self._text + b"\n" + printed)[-REMEMBERED_BYTES:]

    def others(self, lines: list[bytes]) -> list[bytes]:
        """A launcher may label a rank's line, and two ranks, or two streams, may share one."""
        lines = [line for line in lines if line not in self._lines]
        if not lines or len(lines) > MOST_COMPARED_LINES:
            return lines
        lengths = {len(line) for line in self._lines if len(line) >= TELLING_BYTES}
        return [
            line
            for line in lines
            if not (len(line) >= TELLING_BYTES and line + b"\n" in self._text)
            if not any(line[-length:] in self._lines for length in lengths)
            if not self._is_two(line)
        ]

    def _is_two(self, line: bytes) -> bool:
        cuts = range(1, min(len(line), TELLING_BYTES))
        return any(line[:-cut] in self._lines and line[-cut:] in self._lines for cut in cuts)


class JobOutput:
    def __init__(self, folder: Path, redactor: Callable[[], Redactor]) -> None:
        self._redactor = redactor
        self._streams = [Stream(1, folder / "stdout")]
        if not os.path.sameopenfile(1, 2):  # Else one serves for both, which keeps their order.
            self._streams.append(Stream(2, folder / "stderr"))
        self._echoes = Echoes()
        self._read: dict[Probed, int] = {}
        self._open_lines: dict[Probed, bytes] = {}
        self._logs: dict[Probed | None, RankLog] = {None: RankLog(redactor, time.monotonic())}

    @property
    def descriptors(self) -> tuple[int, int]:
        """The job's standard output and error."""
        return self._streams[0].descriptor, self._streams[-1].descriptor

    def drain(self) -> None:
        """Once the job is gone."""
        for stream in self._streams:
            stream.drain()

    def take(self, ranks: RankTable, *, last: bool = False) -> list[LogLines]:
        # The streams are read first: a rank's probe has each text before the streams do.
        streamed = [line for stream in self._streams for line in stream.new_lines(last)]
        ranks.refresh()
        now = time.monotonic()
        for probed in ranks.probed:
            if probed not in self._logs:
                self._logs[probed], self._read[probed] = RankLog(self._redactor, now), 0
        for probed, read in self._read.items():
            printed, self._read[probed] = probed.output_since(read)
            if printed:
                self._logs[probed].feed(printed, now)
                text = self._open_lines.get(probed, b"") + printed
                self._echoes.expect(text)
                self._open_lines[probed] = text.rpartition(b"\n")[2][-LONGEST_LOG_LINE:]
        if others := self._echoes.others(streamed):
            self._logs[None].feed(b"\n".join([*others, b""]), now)
        records: list[LogLines] = []
        for source, lines in list(self._logs.items()):
            gone = source is not None and source not in ranks.probed
            rank = source.rank if source else None
            records += as_records(rank, lines.take(now, last=last or gone))
            if source and gone:
                del self._logs[source], self._read[source]
                self._open_lines.pop(source, None)
        return records
