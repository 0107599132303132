"""A rank's side of its files."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import layout
from .endings import record_endings
from .files import describe, summarize, write_whole
from .leaving import LONGEST_WAIT, wait_for_gloo_threads
from .responder import Captures, start_responder
from .ring import Call, Channel, Ring
from .sites import Sites

LAUNCH_VARIABLES = (
    "RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "TORCHELASTIC_RUN_ID",
)

Phase = tuple[str, float]
"""A name, and the time at which its patience ends, or NaN."""


class Rank:
    def __init__(self, folder: str) -> None:
        self._stem = os.path.join(folder, str(os.getpid()))
        os.close(self._open(f"{os.getpgrp()}.group"))  # The keeper knows ranks by this.
        self._notes = self._open("notes")
        self._note_count = 0
        self._lock = threading.RLock()
        self.name = functools.lru_cache(maxsize=None)(self._name)
        """The number of the note that names an operation, a dtype or a mark."""
        self._noted_threads: set[int] = set()
        self._threads = threading.local()
        self._sites = Sites(self.note)
        self._marked: Phase = ("", math.nan)
        self._open_phases: dict[object, Phase] = {}
        self._handling: tuple[int, str] | None = None
        self._owned = True
        self.recording = True
        self.note("launch", **{name: os.environ.get(name) for name in LAUNCH_VARIABLES})
        world_size = float(os.environ.get("WORLD_SIZE") or "nan")
        self.ring = Ring(f"{self._stem}.ring", layout.given_rank() or 0, world_size)
        self._record_endings()
        for stream in (sys.stdout, sys.stderr):
            self._copy_output(stream)
        self.captures = Captures()
        start_responder(self._stem, self.captures)
        atexit.register(self._quiet_native_threads)

    def disown(self) -> None:
        """In a forked child, which shares the parent's memory map and must not write to it."""
        self._owned = self.recording = False
        self.ring.timeline.disown()

    def turn_off(self, reason: str) -> None:
        """Stop recording calls for good: a history with holes would mislead."""
        if self.recording:
            self.recording = False
            self.ring.set("recording", 0)
            with contextlib.suppress(OSError):
                self.note("off", reason=reason)
                print(f"stagewatch: warning: the probe is off: {reason}", file=sys.stderr)

    def safely(self, record: Callable[..., Any], *args: Any) -> Any:
        if not self.recording:
            return None
        try:
            return record(*args)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: Exception) -> None:
        own = type(error).__module__ in ("builtins", "struct")
        if not own or isinstance(error, TimeoutError):
            raise error  # From a signal handler of the script, which must get it.
        self.turn_off(f"it failed to record a call ({error!r})")

    def note(self, kind: str, **content: Any) -> int:
        with self._lock:
            line = json.dumps({"kind": kind, **content}).encode() + b"\n"
            if os.write(self._notes, line) < len(line):
                raise OSError(f"no space left for {self._stem}.notes")
            self._note_count += 1
            return self._note_count - 1

    def write(self, kind: str, **content: Any) -> None:
        if self._owned:
            write_whole(f"{self._stem}.{kind}", **content)

    def _name(self, thing: object) -> int:
        return self.note("name", name=str(thing).removeprefix("torch."))

    def begin(
        self, channel: Channel, op: int, peer: int, sizes: tuple[int, int, int], flags: int
    ) -> Call:
        if (error := sys.exc_info()[1]) is not None:
            flags |= layout.HANDLING
            # Not the exception itself: its frames would keep the tensors of a failed step alive.
            if (key := (id(error), summarize(error))) != self._handling:
                self._handling = key
                self.write("handling", **describe(error))
        thread = getattr(self._threads, "native", None) or self._meet_thread()
        return self.ring.begin(channel, op, peer, sizes, flags, thread, self._sites.here())

    def set_joined(self, state: layout.Joined) -> None:
        self.ring.set("joined", layout.JOINED.index(state))
        self.ring.advance()

    def mark(
        self,
        *,
        step: int | None = None,
        phase: str | None = None,
        stage: int | None = None,
        microbatch: int | None = None,
        patience: float | None = None,
        doing: str | None = None,
        work: float = math.nan,
    ) -> None:
        ring = self.ring
        news = doing or phase or step not in (None, ring.get("step"))
        if step is not None and step != ring.get("step"):
            ring.set("step", step)
            ring.set("stepped", time.monotonic())
            ring.set("microbatch", math.nan)
            ring.advance()
        if phase is not None and phase != self._marked[0]:
            self._marked = (phase, math.nan)
            self._change_phase()
        if microbatch is not None and microbatch != ring.get("microbatch"):
            ring.set("microbatch", microbatch)
            ring.advance()
        if stage is not None:
            ring.set("stage", stage)
        if patience is not None:
            self._marked = (self._marked[0], time.monotonic() + patience)
            self._show_phase()
        if news:
            self.safely(lambda: self.add_mark(doing or phase or "step", work=work))

    def add_mark(self, label: str, **more: float) -> None:
        get = self.ring.get
        place = get("step"), get("stage"), get("microbatch")
        self.ring.timeline.add(self.name(label), *place, **more)

    @contextlib.contextmanager
    def within(self, phase: str, patience: float | None) -> Iterator[None]:
        """Phases nest, and those of several threads overlap, so they may end in any order."""
        key, until = object(), math.nan if patience is None else time.monotonic() + patience
        self._open_phases[key] = (str(phase), until)
        self._change_phase()
        try:
            yield
        finally:
            del self._open_phases[key]
            if self._owned:
                self._change_phase()

    def _change_phase(self) -> None:
        self.ring.advance()
        self.ring.set("microbatch", math.nan)
        self._show_phase()

    def _show_phase(self) -> None:
        """The newest phase's name, and the longest patience of all that are open."""
        with self._lock:
            phases = [self._marked, *self._open_phases.copy().values()]
            ends = [until for _, until in phases if not math.isnan(until)]
            self.ring.set_phase(phases[-1][0])
            self.ring.set("patience_until", max(ends, default=math.nan))

    def _meet_thread(self) -> int:
        native = self._threads.native = threading.get_native_id()
        if native not in self._noted_threads:  # Native threads lose their locals.
            self._noted_threads.add(native)
            self.note("thread", ident=threading.get_ident(), native=native)
        return native

    def _open(self, kind: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        return os.open(f"{self._stem}.{kind}", flags, 0o600)

    def _record_endings(self) -> None:
        faulthandler.register(layout.dump_signal(), self._open("dumps"))
        if not faulthandler.is_enabled():
            _enable_faulthandler_unseen(self._open("fatal"))
        record_endings(self.write, self._script_ends)

    def _script_ends(self) -> None:
        if self._owned and math.isnan(self.ring.get("calls_at_exit")):
            self.ring.set("calls_at_exit", self.ring.get("calls"))
            if not hasattr(sys, "last_value"):  # To die of a timeout is no progress.
                self.ring.advance()

    def _quiet_native_threads(self) -> None:
        """One that asks for the GIL inside torch while Python shuts down aborts the process."""
        if self._owned:
            wait_for_gloo_threads()
            self.captures.none_may_begin.acquire(timeout=LONGEST_WAIT)  # Stops the responder.

    def _copy_output(self, stream: Any) -> None:
        """Keep the latest output, and leave the stream the same object on the same descriptor."""
        if stream is None:
            return
        write = stream.write

        def copying_write(text: str, /) -> Any:
            try:
                if self._owned:
                    self.ring.add_output(text)
            except (AttributeError, TypeError):
                pass  # It is no text, or the interpreter has taken this package apart to exit.
            return write(text)

        stream.write = copying_write


def _enable_faulthandler_unseen(descriptor: int) -> None:
    """A job that turns it on only if it is off must still get the stack where it wants it."""
    enable, is_enabled = faulthandler.enable, faulthandler.is_enabled
    enable(descriptor)
    by_job = False

    def enable_for_job(*args: Any, **kwargs: Any) -> None:
        nonlocal by_job
        enable(*args, **kwargs)
        by_job = True

    faulthandler.enable = enable_for_job
    faulthandler.is_enabled = lambda: by_job and is_enabled()
