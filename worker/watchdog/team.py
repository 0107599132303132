"""The `watch` processes of one job, which meet in the report folder.

Each writes only its own files, in `nodes/JOB/`, so the file system needs no locks. A peer is alive
while its file keeps changing, so clocks need not agree. The first name among those whose job still
runs leads: it asks for captures and writes the report.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from stagewatch.diagnosis.evidence import NodeEvidence, Process, RankEvidence
from stagewatch.protocol.job import Message
from stagewatch.protocol.ranks import RankPulse

from .report_folder import replace_file

LOST_SECONDS = 30.0
READS_PER_SECOND = 16

Outcome = Literal["succeeded", "failed", "hung"]


class Member(Message):
    name: str
    host: str
    beat: int = 0
    attempt: int = 1
    ranks: list[RankPulse] = Field(default_factory=list)
    stalled_seconds: float | None = None
    request: str | None = None
    """Names the capture that the leader wants of everyone."""
    outcome: Outcome | None = None
    ended: bool = False
    """The attempt's processes are gone from this node."""
    left: bool = False

    def ranks_in(self, *states: str) -> set[int]:
        return {pulse.rank for pulse in self.ranks if pulse.state in states}


class Answer(Message):
    request: str | None
    """None for the last word of a node whose part of the job has ended."""
    evidence: NodeEvidence


@dataclass
class _Sighting:
    member: Member
    changed: float | None
    """None for a file that an earlier job with the same address may have left."""


def slurm_job(environment: Mapping[str, str]) -> tuple[str, int] | None:
    """The name and the number of tasks of the step that srun has started several times."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "")
    if "SLURM_STEP_ID" not in environment or not tasks.isdecimal() or int(tasks) < 2:
        return None
    parts = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    return "-".join(["slurm", *(environment.get(part, "0") for part in parts)]), int(tasks)


def rendezvous_job(launch: Mapping[str, str | None], watching_one_rank: bool) -> str | None:
    """A name that the nodes of a job share, from a rank's environment. None on a single node."""
    world_size = launch["WORLD_SIZE"]
    local_size = launch["LOCAL_WORLD_SIZE"] or launch["LOCAL_SIZE"]
    if world_size in (None, local_size or ("1" if watching_one_rank else world_size)):
        return None
    parts = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
    return hashlib.sha256(repr([launch[part] for part in parts]).encode()).hexdigest()[:16]


class Team:
    """Until it joins a job's folder, a team is this process alone."""

    def __init__(self, reports: Path, host: str) -> None:
        self.me = Member(name=f"{host}-{os.getpid()}", host=host)
        self._size = 1  # Only Slurm tells how many members there should be.
        self._root = reports / "nodes"
        self._folder: Path | None = None
        self._sightings: dict[str, _Sighting] = {}
        self._strangers: set[str] = set()
        self._read = 0.0
        if step := slurm_job(os.environ):
            self.join(step[0])
            self._size = step[1]

    @property
    def joined(self) -> bool:
        return self._folder is not None

    def join(self, job: str) -> None:
        self._folder = self._root / job

    def exchange(self) -> None:
        """Write this member's state, and read the others'."""
        if self._folder is None:
            return
        self.me.beat += 1
        self._write("member", self.me)
        now = time.monotonic()
        if now - self._read >= len(self._sightings) / READS_PER_SECOND:
            for path in self._folder.glob("*.member"):
                self._sight(path, now)
            self._read = now

    def has_met_everyone(self) -> bool:
        return len(self._sightings) + 1 >= self._size

    def peers(self) -> list[Member]:
        return [
            sighting.member
            for name, sighting in self._sightings.items()
            if sighting.changed is not None and name not in self._strangers
        ]

    def in_attempt(self) -> list[Member]:
        return [peer for peer in self.peers() if peer.attempt == self.me.attempt]

    def peer_has(self, outcome: Outcome) -> bool:
        return any(peer.outcome == outcome for peer in self.in_attempt())

    def is_gone(self, peer: Member) -> bool:
        changed = self._sightings[peer.name].changed or 0.0
        allowed = LOST_SECONDS + 2 * len(self._sightings) / READS_PER_SECOND
        return peer.left or self._read - changed > allowed

    def running(self) -> list[Member]:
        """The members within reach whose part of this attempt runs, the leader first."""
        peers = [peer for peer in self.in_attempt() if not self.is_gone(peer)]
        members = [member for member in (self.me, *peers) if member.outcome is None]
        return sorted(members, key=lambda member: member.name)

    def stalled_seconds(self) -> float | None:
        """The job has stalled when every node that has ranks says so."""
        living = ("starting", "running", "waiting", "frozen")
        votes = [member.stalled_seconds for member in self.running() if member.ranks_in(*living)]
        return min(vote or 0.0 for vote in votes or [None]) or None

    def answer(self, request: str | None, evidence: NodeEvidence) -> None:
        self._write("answer", Answer(request=request, evidence=evidence))

    def evidence_of(self, peer: Member, request: str) -> NodeEvidence | None:
        assert self._folder
        with contextlib.suppress(OSError, ValidationError):
            answer = Answer.model_validate_json((self._folder / f"{peer.name}.answer").read_bytes())
            if answer.request == (None if peer.outcome else request):
                return answer.evidence
        return None

    def leave(self) -> None:
        self.me.left = True
        self._read = 0.0
        self.exchange()
        all_left = all(sighting.member.left for sighting in self._sightings.values())
        if self._folder and self.has_met_everyone() and all_left:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, kind: str, content: Message) -> None:
        if self._folder:
            # A folder that is away for a moment must not end the job. Peers notice the silence.
            with contextlib.suppress(OSError):
                path = self._folder / f"{self.me.name}.{kind}"
                replace_file(path, content.model_dump_json(exclude_defaults=True), self._folder)

    def _sight(self, path: Path, now: float) -> None:
        if path.stem == self.me.name:
            return
        try:
            member = Member.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return
        before = self._sightings.get(member.name)
        if before is None:
            self._sightings[member.name] = _Sighting(member, now if self._size > 1 else None)
        elif before.member.beat != member.beat:
            self._sightings[member.name] = _Sighting(member, now)
            shared = member.ranks_in("running", "waiting") & self.me.ranks_in("running", "waiting")
            if shared and member.attempt == self.me.attempt:
                self._strangers.add(member.name)  # The same rank twice: another job after all.


def last_known(peer: Member) -> NodeEvidence:
    """What stands for a node that does not answer."""
    ranks = [
        RankEvidence(
            rank=pulse.rank,
            process=Process(pid=pulse.pid),
            stage=pulse.stage,
            step=pulse.step,
            phase=pulse.phase,
        )
        for pulse in peer.ranks
    ]
    return NodeEvidence(host=peer.host, answered=False, ranks=ranks)
