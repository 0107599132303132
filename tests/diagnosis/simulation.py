"""Simulates a pipeline × tensor × data job until it stops, and gives the evidence of that moment.

It shares no logic with the diagnosis: calls meet as a backend pairs them, by their order alone.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewatch.diagnosis.evidence import (
    Bundle,
    Call,
    Capture,
    Group,
    HandledException,
    NodeEvidence,
    Process,
    RankEvidence,
    Thread,
    recent_calls,
)
from tests.diagnosis import scenes
from tests.diagnosis.programs import Batch, Halt, Layout, Program, Sync

RANKS_PER_NODE = 8
STALLED = 30.0


class Issued(NamedTuple):
    op: object
    group: str
    peer: int | None
    seq: int
    key: tuple
    position: int


@dataclass
class SimulatedRank:
    program: Program
    position: int = 0
    """The instruction that the backend is at."""
    issued: list[Issued] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    awaits: set = field(default_factory=set)
    entered: bool = False


class Simulation:
    """On `nccl` a call only enqueues, and Python runs on to its next read from the device."""

    def __init__(self, layout: Layout, programs, *, backend="gloo", short_sends_complete=True):
        self.layout = layout
        self.backend = backend
        self.short_sends_complete = short_sends_complete or backend == "gloo"
        self.ranks = [SimulatedRank(program) for program in programs]
        self.arrivals = defaultdict(list)
        self.complete = set()

    def run(self, moves=None, seed=0):
        """Until nothing can move, or for so many moves in a random order."""
        rng = random.Random(seed)
        ready = list(range(len(self.ranks)))
        while ready and moves != 0:
            moves = moves and moves - 1
            pick = rng.randrange(len(ready))
            ready[pick], ready[-1] = ready[-1], ready[pick]
            ready += self._move(ready.pop())
        return self

    @property
    def finished(self):
        return all(rank.position == len(rank.program) for rank in self.ranks)

    def _move(self, number):
        rank = self.ranks[number]
        if rank.position == len(rank.program) or isinstance(rank.program[rank.position], Halt):
            return []
        batch = rank.program[rank.position]
        if rank.entered or isinstance(batch, Sync):
            rank.position, rank.entered = rank.position + 1, False
            return [number]
        rank.entered = True
        calls = self._issue(number, rank.position)
        rank.awaits = {call.key for call in calls} if batch.waits else set()
        woken = [] if rank.awaits else [number]
        for call in calls:
            woken += self._arrive(number, call)
        return woken

    def _issue(self, number, position):
        rank = self.ranks[number]
        calls = []
        for op in rank.program[position].ops:
            group = self.layout.group_name(op.axis, number)
            peer = None if op.toward is None else self.layout.neighbour(number, op.toward)
            channel = group
            if peer is not None:
                channel = (group, number, peer) if op.name == "send" else (group, peer, number)
            rank.counts[channel] += 1
            seq = rank.counts[channel]
            calls.append(Issued(op, group, peer, seq, (channel, seq), position))
        rank.issued += calls
        return calls

    def _arrive(self, number, call):
        arrived = self.arrivals[call.key]
        arrived.append((number, call.op))
        needed = len(self.layout.members(call.op.axis, number)) if call.peer is None else 2
        if len(arrived) < needed or not self._agree([op for _, op in arrived]):
            return []
        self.complete.add(call.key)
        woken = []
        for member, _ in self.arrivals.pop(call.key):
            awaits = self.ranks[member].awaits
            if call.key in awaits:
                awaits.remove(call.key)
                woken += [] if awaits else [member]
        return woken

    def _agree(self, ops):
        if ops[0].toward is None:
            return len({(op.name, op.bytes) for op in ops}) == 1
        send, recv = sorted(ops, key=lambda op: op.name != "send")
        return send.bytes == recv.bytes or (send.bytes < recv.bytes and self.short_sends_complete)

    def bundle(self, captures=2):
        """Captures that are all alike, which is the hardest case for a healthy job."""
        if self.backend == "nccl":
            self._run_ahead()
        taken = [self._capture(STALLED + 2 * index) for index in range(captures)]
        return Bundle(world_size=len(self.ranks), captures=taken)

    def _run_ahead(self):
        for number, rank in enumerate(self.ranks):
            position = max([rank.position, *(call.position + 1 for call in rank.issued[-1:])])
            while position < len(rank.program) and isinstance(rank.program[position], Batch):
                self._issue(number, position)
                position += 1

    def _capture(self, stalled):
        ranks = [self._evidence(number, stalled) for number in range(len(self.ranks))]
        nodes = [
            NodeEvidence(host=f"gpu-{i // RANKS_PER_NODE:02}", ranks=ranks[i : i + RANKS_PER_NODE])
            for i in range(0, len(ranks), RANKS_PER_NODE)
        ]
        return Capture(stalled_seconds=stalled, nodes=nodes)

    def _evidence(self, number, stalled):
        rank = self.ranks[number]
        first_recent = len(rank.issued) - recent_calls(len(self.ranks))
        kept = [
            call
            for index, call in enumerate(rank.issued)
            if index >= first_recent or call.key not in self.complete
        ]
        lines = {line: index for index, line in enumerate(dict.fromkeys(c.op.line for c in kept))}
        stop = self._host_instruction(rank)
        halt = stop if isinstance(stop, Halt) else Halt("finished" if stop is None else "none")
        return RankEvidence(
            rank=number,
            process=self._process(number, stop, halt),
            joined="left" if stop is None else "yes",
            stage=self.layout.stage(number),
            groups={
                self.layout.group_name(axis, number): Group(
                    ranks=self.layout.members(axis, number), backend=self.backend
                )
                for axis in ("world", "pipeline", "tensor", "data")
            },
            calls=[self._call(number, call, lines, stalled) for call in kept],
            sites=[scenes.user_stack(line) for line in lines],
            exception=HandledException(summary=stop.handles)
            if getattr(stop, "handles", None)
            else None,
        )

    def _host_instruction(self, rank):
        position = rank.position
        if self.backend == "nccl":
            while position < len(rank.program) and isinstance(rank.program[position], Batch):
                if rank.program[position].handles:
                    break
                position += 1
        return rank.program[position] if position < len(rank.program) else None

    def _call(self, number, call, lines, stalled):
        rank = self.ranks[number]
        waits = rank.program[call.position].waits
        state = "done" if call.key in self.complete else "issued"
        if state == "issued" and waits and self.backend == "gloo":
            state = "blocked"
        age = stalled + (len(rank.program) - call.position) / 100
        return Call(
            op=call.op.name,
            group=call.group,
            seq=call.seq,
            state=state,
            peer=call.peer,
            numel_in=call.op.numel,
            numel_out=call.op.numel,
            dtype=call.op.dtype,
            thread=1000 + number,
            site=lines[call.op.line],
            age=age,
            waited=age - 0.001 if waits and self.backend == "nccl" else None,
        )

    def _process(self, number, stop, halt):
        pid = 1000 + number
        if halt.kind in ("finished", "exit"):
            return Process(pid=pid, state="exited", exit_code=-9 if halt.kind == "exit" else 0)
        if isinstance(stop, Halt):
            frames = scenes.HALTS[halt.kind]()
        elif self.backend == "nccl":
            frames = scenes.user_stack(scenes.TOLIST)
        elif self.ranks[number].awaits:
            frames = scenes.in_call(stop.ops[0].name, stop.ops[0].line)
        else:
            frames = scenes.HALTS["compute"]()
        active = halt.kind in ("spin", "compute") or (
            self.backend == "nccl" and halt.kind == "none"
        )
        main = Thread(id=pid, name="MainThread", main=True, active=active, frames=frames)
        return Process(
            pid=pid,
            state="stopped" if halt.kind == "freeze" else "sleeping",
            cpu_share=float(active),
            samples=[[main, scenes.feeder_thread()] for _ in range(2)],
        )
