"""The output of Python's faulthandler, which names neither processes nor the main thread."""

import re
from collections.abc import Iterable

from ..evidence import Frame, Thread
from ..frames import is_top_level
from .dumps import Dump, Dumps, add_frame
from .headings import read_heading
from .lines import Label

_THREAD = re.compile(
    r"(?:(?:Current thread|Thread) (0x[\da-f]{1,16})(?: \[(.{0,200})\])?|Stack)"
    r" \(most recent call first\):$"
)
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}|\?{3}) in (.{1,300})')
_BANNER = re.compile(r"Timeout \(\d|Fatal Python error")
_RUNS_MODULES = re.compile(r"importlib|runpy")


def read(label: Label, lines: Iterable[str]) -> list[Dump]:
    dumps = Dumps(label)
    seen: set[str | None] = set()
    ended, cut_off = True, False
    for line in map(str.strip, lines):
        if header := _THREAD.search(line):
            # The main thread is the oldest, so it is printed last.
            if ended or not seen or header[1] in seen or _is_main(dumps[-1].threads[-1]):
                dumps.start()
                seen, ended = set(), False
            seen.add(header[1])
            dumps[-1].address = header[1]
            dumps[-1].threads.append(Thread(name=header[2]))
        elif frame := _FRAME.fullmatch(line):
            if ended or (not seen and _starts_anew(dumps[-1].threads[-1], frame)):
                cut_off = cut_off or not (dumps or dumps.announced)
                dumps.start().threads.append(Thread())
                seen, ended = set(), False
            number = int(frame[2]) if frame[2].isdecimal() else None
            add_frame(dumps[-1].threads[-1].frames, Frame(frame[3], frame[1], number))
        elif _BANNER.match(line):
            ended = True
        elif label.rank is None and (heading := read_heading(line)):
            dumps.announce(heading)
            ended = True
    for dump in dumps:
        last = dump.threads[-1]
        last.main = _is_main(last)
    # Frames before the first header are the end of a stack, and would look like a rank.
    return dumps[1:] if cut_off and any(dump.address for dump in dumps) else dumps


def _starts_anew(thread: Thread, frame: re.Match[str]) -> bool:
    """Without headers, a stack ends at its script's top level, unless that was imported or run."""
    if not _is_main(thread) or _RUNS_MODULES.search(frame[1]):
        return False
    # People take importlib's frames out, which leaves one module's top level under another's.
    last = thread.frames[-1]
    imported = frame[3] == "<module>" and frame[1] != last.file
    return last.function != "<module>" or not (imported or last.file.endswith("__init__.py"))


def _is_main(thread: Thread) -> bool:
    return bool(thread.frames) and is_top_level(thread.frames[-1])
