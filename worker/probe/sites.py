"""Call sites: the frames from a call out to the user's code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

MAX_FRAMES = 48
USER_FRAMES = 3
MAX_SITES = 20_000
PROBE_FOLDER = os.path.dirname(__file__)
STANDARD_LIBRARY = os.path.dirname(os.__file__)


@functools.cache
def is_library(file: str) -> bool:
    return (
        "-packages/" in file
        or "/torch/" in file
        or file.startswith((STANDARD_LIBRARY, PROBE_FOLDER, "<frozen"))
    )


class Sites:
    def __init__(self, note: Callable[..., int]) -> None:
        self._note = note
        # The code objects are kept so that their ids, the cheapest key, are never reused.
        self._known: dict[tuple[int, ...], tuple[int, list[CodeType]]] = {}

    def here(self) -> int:
        """The number of the note that describes this thread's stack."""
        frames: list[FrameType] = []
        key: list[int] = []
        wanted = USER_FRAMES
        frame: FrameType | None = sys._getframe(2)  # The public ways cost 100 times as much.
        while frame is not None and wanted and len(frames) < MAX_FRAMES:
            code = frame.f_code
            frames.append(frame)
            key += (id(code), frame.f_lasti)
            wanted -= not is_library(code.co_filename)
            frame = frame.f_back
        known = self._known.get(tuple(key))
        return known[0] if known else self._add(tuple(key), frames)

    def _add(self, key: tuple[int, ...], frames: list[FrameType]) -> int:
        if len(self._known) >= MAX_SITES:
            return -1
        described = [
            (frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) for frame in frames
        ]
        number = self._note("site", frames=described)
        self._known[key] = (number, [frame.f_code for frame in frames])
        return number
