"""What a rank does between its calls: its marks, DDP's waits and Python's garbage collections."""

from __future__ import annotations

import gc
from functools import partial
from itertools import count, cycle
from math import nan
from time import monotonic
from typing import Any

from .layout import COLLECTION_SLOTS, COLLECTIONS_AT, MARK, MARK_SLOTS, MARKS_AT, SPLITS_AT


class Timeline:
    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self._numbers = count()
        times = memoryview(memory)[COLLECTIONS_AT:SPLITS_AT].cast("d")
        self._on_collection = _stamping(
            start=times[:COLLECTION_SLOTS], stop=times[COLLECTION_SLOTS:]
        )
        gc.callbacks.append(self._on_collection)

    def add(self, label: int, *place: float, work: float = nan, since: float = nan) -> None:
        """`place` is the step, the stage and the microbatch."""
        at = MARKS_AT + next(self._numbers) % MARK_SLOTS * MARK.size
        MARK.pack_into(self._memory, at, monotonic(), since, label, *place, work)

    def disown(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)


def _stamping(**times: Any) -> Any:
    """A callback that writes the time of each phase of a collection into that phase's ring.

    It is built of C functions alone. In one written in Python, the handler of a signal that came
    during the collection would run, and its KeyboardInterrupt or SystemExit would be dropped.
    """

    def stamp(ring: Any) -> property:
        writes = map(ring.__setitem__, cycle(range(len(ring))), iter(monotonic, None))
        return property(partial(next, writes))

    phases = type("Phases", (), {phase: stamp(ring) for phase, ring in times.items()})
    return partial(getattr, phases())
