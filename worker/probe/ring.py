"""Writes a rank's state and calls to memory that outlives it."""

from __future__ import annotations

import mmap
import os
import threading
from math import nan
from threading import get_ident
from time import monotonic, time_ns

from . import layout
from .layout import (
    AWAITED_AT,
    BATCH_TAG,
    BLOCKED,
    DONE,
    EMPTY,
    FAILED,
    FIELD,
    ISSUED,
    LEFT_AT,
    ON_DEVICE,
    QUEUED,
    RECORD,
    RECORDS_AT,
    RING_SLOTS,
)
from .splits import SplitRing
from .timeline import Timeline

PROGRESS, CHATTER, CALLS = FIELD["progress"], FIELD["chatter"], FIELD["calls"]
BLOCKED_SINCE, BLOCKED_SECONDS = FIELD["blocked_since"], FIELD["blocked_seconds"]
CHATTER_NUMEL = 1024
KEEPING_TRIES = 16
TAG_COUNTERS = 4093
"""Some jobs give every message a new tag, so tags from this one on share as many counters. Both
ends share them alike. It is a prime, since tags are often made of multiples of round numbers."""
RECORD_SIZE = RECORD.size

Channel = tuple[int, int, int, int]
"""What a sequence number counts: group, op, peer and tag. Collectives have the group alone."""


class Call:
    """A handle on a record. `offset` is None once the record has been overwritten."""

    __slots__ = ("channel", "clock", "flags", "offset", "seq", "state")

    def __init__(self, channel: Channel, flags: int, clock: int, offset: int, seq: int) -> None:
        self.channel = channel
        self.flags = flags
        self.clock = clock
        self.offset: int | None = offset
        self.seq = seq
        self.state = BLOCKED


class Ring:
    def __init__(self, path: str, rank: int, world_size: float) -> None:
        now = monotonic()
        header = dict.fromkeys(FIELD, nan)
        header.update(rank=rank, world_size=world_size, started=now, progress=now, chatter=now)
        header.update(joined=0, recording=1, calls=0, blocked_seconds=0)
        header.update(output_size=0, main_output_size=0)
        try:
            with open(f"{path}.part", "w+b") as file:
                # Real bytes, not a hole: on a full disk, writing to a mapped hole is fatal.
                file.write(layout.HEADER.pack(*header.values()).ljust(layout.FILE_SIZE, b"\0"))
                file.flush()
                self._memory = mmap.mmap(file.fileno(), layout.FILE_SIZE)
        except OSError:
            os.unlink(f"{path}.part")  # The job may need what room there was.
            raise
        os.replace(f"{path}.part", path)
        self._doubles = memoryview(self._memory).cast("d")
        self._header = self._doubles[: len(FIELD)]
        self._main = os.getpid()
        self._main_ident = threading.main_thread().ident
        self._lock = threading.RLock()
        self._count = 0
        self._seqs: dict[Channel, int] = {}
        self._slots: list[Call | None] = [None] * (RING_SLOTS + layout.KEPT_SLOTS)
        self._next_kept = 0
        self.timeline = Timeline(self._memory)
        self.splits = SplitRing(self._memory)

    def get(self, field: str) -> float:
        return self._header[FIELD[field]]

    def set(self, field: str, value: float) -> None:
        self._header[FIELD[field]] = value

    def advance(self) -> None:
        self._header[PROGRESS] = monotonic()

    def set_phase(self, name: str) -> None:
        text = name.encode(errors="replace")[: layout.PHASE_SIZE].ljust(layout.PHASE_SIZE, b"\0")
        self._memory[layout.PHASE_AT : layout.PHASE_AT + layout.PHASE_SIZE] = text

    def add_output(self, text: str) -> None:
        data = text[-layout.OUTPUT_SIZE :].encode(errors="replace")[-layout.OUTPUT_SIZE :]
        size = int(self.get("output_size"))
        start = size % layout.OUTPUT_SIZE
        room = layout.OUTPUT_SIZE - start
        for at, part in ((layout.OUTPUT_AT + start, data[:room]), (layout.OUTPUT_AT, data[room:])):
            self._memory[at : at + len(part)] = part
        self.set("output_size", size + len(data))
        if get_ident() == self._main_ident:
            self._header[FIELD["main_output_size"]] += len(data)

    def begin(
        self,
        channel: Channel,
        op: int,
        peer: int,
        sizes: tuple[int, int, int],
        flags: int,
        thread: int,
        site: int,
    ) -> Call:
        """Record a call, with this thread blocked in it. `sizes` is numel in, numel out, dtype."""
        numel_in, numel_out, dtype = sizes
        header, on_main = self._header, thread == self._main
        clock = PROGRESS if on_main or max(numel_in, numel_out) > CHATTER_NUMEL else CHATTER
        tag = channel[3]
        if not BATCH_TAG <= tag < TAG_COUNTERS:
            channel = (*channel[:3], TAG_COUNTERS + tag % TAG_COUNTERS)
        with self._lock:
            now, number = monotonic(), self._count
            seq = self._seqs[channel] = self._seqs.get(channel, 0) + 1
            slot = number % RING_SLOTS
            if (old := self._slots[slot]) is not None:
                source, old.offset = old.offset, None
                if old.state != DONE or self._seqs[old.channel] == old.seq:
                    self._keep(old, source)
            at = RECORDS_AT + slot * RECORD_SIZE
            call = self._slots[slot] = Call(channel, flags, clock, at, seq)
            self._memory[at : at + RECORD_SIZE] = RECORD.pack(
                BLOCKED, flags, number, now, time_ns(), nan, now, op, channel[0],
                seq, peer, tag, numel_in, numel_out, dtype, thread, site,
            )  # fmt: skip
            header[CALLS] = self._count = number + 1
        header[clock] = now
        if on_main:
            header[BLOCKED_SINCE] = now
        return call

    def block(self, call: Call) -> None:
        """This thread waits for the call."""
        if call.state == DONE:
            return
        now = monotonic()
        with self._lock:
            if (at := call.offset) is not None:
                if call.state != QUEUED:
                    self._doubles[(at + AWAITED_AT) // 8] = now
                self._memory[at] = BLOCKED
            call.state = BLOCKED
        if get_ident() == self._main_ident:
            self._header[BLOCKED_SINCE] = now

    def release(self, call: Call) -> None:
        """This thread goes on, and the call is not known to be complete."""
        self._go_on(call, ISSUED if call.state == BLOCKED else None)

    def fail(self, call: Call) -> None:
        """The call, or the wait for it, has raised."""
        self.release(call)
        call.flags |= FAILED
        self._amend(call, flags=call.flags)

    def finish(self, call: Call) -> None:
        """The wait for the call has returned."""
        self._go_on(call, QUEUED if call.flags & ON_DEVICE else DONE)

    def retract(self, call: Call) -> None:
        """The backend refused the call, so no other rank will count it."""
        with self._lock:
            if self._seqs[call.channel] == call.seq:
                self._seqs[call.channel] -= 1
            self._go_on(call, EMPTY)

    def name_source(self, call: Call, peer: int) -> None:
        """Count a receive from any source among those from the rank that answered it."""
        with self._lock:
            self._seqs[call.channel] -= 1
            group, op, _, tag = call.channel
            call.channel = channel = (group, op, peer, tag)
            call.seq = self._seqs[channel] = self._seqs.get(channel, 0) + 1
            self._amend(call, peer=peer, seq=call.seq)

    def _amend(self, call: Call, **changes: int) -> None:
        with self._lock:
            if (at := call.offset) is not None:
                record = layout.Record(*RECORD.unpack_from(self._memory, at))._replace(**changes)
                self._memory[at : at + RECORD_SIZE] = RECORD.pack(*record)

    def _go_on(self, call: Call, state: int | None) -> None:
        """This thread no longer waits. A call that is done stays so."""
        now, header = monotonic(), self._header
        if get_ident() == self._main_ident and (since := header[BLOCKED_SINCE]) <= now:  # Not NaN.
            header[BLOCKED_SINCE] = nan
            header[BLOCKED_SECONDS] += now - since
        with self._lock:
            if state is None or call.state == DONE:
                return
            call.state, at = state, call.offset
            if state >= QUEUED:
                header[call.clock] = now
                if at is not None:
                    self._doubles[(at + LEFT_AT) // 8] = now
            if at is not None:
                self._memory[at] = state

    def _worth(self, call: Call | None) -> int:
        """How much a diagnosis needs an old call."""
        if call is None or call.state == EMPTY:
            return 0
        if call.state == BLOCKED:
            return 3
        _, op, _, tag = call.channel
        if call.state == ISSUED and op >= 0:
            return 2
        # A channel's last call tells how far it has come. Tags may be countless, so theirs go.
        return int(tag <= 0 and self._seqs[call.channel] == call.seq)

    def _keep(self, call: Call, source: int | None) -> None:
        """Move a record that is about to be overwritten, if it is worth more than another."""
        if source is None or not (worth := self._worth(call)):
            return
        tries = range(self._next_kept, self._next_kept + KEEPING_TRIES)
        slots = [RING_SLOTS + index % layout.KEPT_SLOTS for index in tries]
        slot = min(slots, key=lambda slot: self._worth(self._slots[slot]))
        self._next_kept = slot - RING_SLOTS + 1
        if self._worth(old := self._slots[slot]) <= worth:
            if old is not None:
                old.offset = None
            self._slots[slot] = call
            call.offset = layout.slot_offset(slot)
            self._memory.move(call.offset, source, RECORD_SIZE)
