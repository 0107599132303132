"""The output of Python's faulthandler, which names neither processes nor the main thread."""

import re
from collections.abc import Iterable

from ..evidence import Frame, Thread
from .dumps import Dump, add_frame
from .lines import Label, read_heading

_THREAD = re.compile(
    r"(?:(?:Current thread|Thread) (0x[\da-f]{1,16})(?: \[(.{0,200})\])?|Stack)"
    r" \(most recent call first\):$"
)
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}|\?{3}) in (.{1,300})')
_BANNER = re.compile(r"Timeout \(\d|Fatal Python error")
_OUTERMOST_OF_MAIN = ("<module>", "_run_module_as_main")


def read(label: Label, lines: Iterable[str]) -> list[Dump]:
    dumps: list[Dump] = []
    seen: set[str | None] = set()
    next_label, ended = label, True
    for line in map(str.strip, lines):
        if header := _THREAD.search(line):
            # The main thread is the oldest, so it is printed last.
            if ended or header[1] in seen or _is_main(dumps[-1].threads[-1]):
                dumps.append(Dump(next_label))
                seen, next_label, ended = set(), label, False
            seen.add(header[1])
            dumps[-1].address = header[1]
            dumps[-1].threads.append(Thread(name=header[2]))
        elif not ended and (frame := _FRAME.fullmatch(line)):
            number = int(frame[2]) if frame[2].isdecimal() else None
            add_frame(dumps[-1].threads[-1].frames, Frame(frame[3], frame[1], number))
        elif _BANNER.match(line):
            ended = True
        elif label.rank is None and (heading := read_heading(line)):
            next_label = label._replace(rank=heading.rank, host=heading.host or label.host)
            ended = True
    for dump in dumps:
        last = dump.threads[-1]
        last.main = _is_main(last)
    return dumps


def _is_main(thread: Thread) -> bool:
    return bool(thread.frames) and thread.frames[-1].function in _OUTERMOST_OF_MAIN
