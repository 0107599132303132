"""The `watch` processes of one job, which meet in the report folder.

Each writes only its own files, in `nodes/JOB/`, so the file system needs no locks. A peer is alive
while its file keeps changing, so clocks need not agree, and what an earlier job left counts for
nothing. The first name among those whose job still runs leads: it asks for captures and writes the
report.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from stagewatch.diagnosis.evidence import NodeEvidence
from stagewatch.diagnosis.nodes import job_stalled_seconds, stand_in
from stagewatch.protocol.job import Message
from stagewatch.protocol.worker import Profiled
from stagewatch.slowness.evidence import NodeProfile

from .node_status import Answer, NodeStatus, slurm_job
from .report_folder import replace_file

LOST_SECONDS = 30.0
READS_PER_SECOND = 16
LONGEST_ROUND = 3.0
"""More time between two looks at the folder was lost here, so the peers may have lost it too."""


@dataclass
class _Sighting:
    member: NodeStatus
    changed: float | None = None
    """By the group's `_listened`. None for a file that has never been seen to change."""
    ran_in: int | None = None
    """The last attempt in which its job was seen to run."""


class NodeGroup:
    """Until it joins a job's folder, a group is this process alone."""

    def __init__(
        self, reports: Path, host: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.me = NodeStatus(name=f"{host}-{os.getpid()}", host=host)
        self.trouble: OSError | None = None
        """Why the last exchange failed. The peers' silence then says nothing about them."""
        self._clock = clock
        self._size = 1  # Only Slurm tells how many members there should be.
        self._root = reports / "nodes"
        self._folder: Path | None = None
        self._sightings: dict[str, _Sighting] = {}
        self._strangers: set[str] = set()
        self._read = 0.0
        self._listened = 0.0
        if step := slurm_job(os.environ):
            self.join(step[0])
            self._size = step[1]

    @property
    def joined(self) -> bool:
        return self._folder is not None

    @property
    def lost_after(self) -> float:
        return LOST_SECONDS + 2 * self._reading_interval

    @property
    def _reading_interval(self) -> float:
        return len(self._sightings) / READS_PER_SECOND

    def join(self, job: str) -> None:
        self._folder = self._root / job

    def exchange(self) -> None:
        """Write this member's state, and read the others'."""
        if self._folder is None:
            return
        self.me.beat += 1
        now = self._clock()
        try:
            self._write("member", self.me)
            if now - self._read >= self._reading_interval:
                names = os.listdir(self._folder)
                self._listened += min(now - self._read, self._reading_interval + LONGEST_ROUND)
                self._read = now
                for name in names:
                    if name.endswith(".member") and name != f"{self.me.name}.member":
                        self._sight(self._folder / name)
        except OSError as error:
            self.trouble = error
        else:
            self.trouble = None

    def has_met_everyone(self) -> bool:
        return sum(each.changed is not None for each in self._sightings.values()) + 1 >= self._size

    def peers(self) -> list[NodeStatus]:
        members = [
            sighting.member
            for name, sighting in self._sightings.items()
            if sighting.changed is not None and name not in self._strangers
            if not (self.me.whole_job or sighting.member.whole_job)
        ]
        # Where a script runs `watch` twice, the second takes over the ranks of the first.
        taken = {pulse.rank for m in (self.me, *members) if not m.left for pulse in m.ranks}
        return [m for m in members if not (m.left and any(p.rank in taken for p in m.ranks))]

    def in_attempt(self) -> list[NodeStatus]:
        return [peer for peer in self.peers() if peer.attempt == self.me.attempt]

    def peer_has_failed(self) -> bool:
        failed = [peer for peer in self.in_attempt() if peer.outcome == "failed"]
        return any(self._ran_with(peer) or not peer.left for peer in failed)

    def peer_has_hung(self) -> bool:
        return any(peer.outcome == "hung" and self._ran_with(peer) for peer in self.in_attempt())

    def _ran_with(self, peer: NodeStatus) -> bool:
        """If not, its outcome may be that of the job before this one."""
        return self._sightings[peer.name].ran_in == self.me.attempt

    def catch_up(self) -> None:
        """The others may have started again before they met this member. Its job joins theirs."""
        attempts = [peer.attempt for peer in self.peers() if not self.is_gone(peer)]
        self.me.attempt = max([self.me.attempt, *attempts])

    def is_gone(self, peer: NodeStatus) -> bool:
        changed = self._sightings[peer.name].changed or 0.0
        return peer.left or self._listened - changed > self.lost_after

    def running(self) -> list[NodeStatus]:
        """The members within reach whose part of this attempt runs, the leader first."""
        peers = [peer for peer in self.in_attempt() if not self.is_gone(peer)]
        members = [member for member in (self.me, *peers) if member.outcome is None]
        return sorted(members, key=lambda member: member.name)

    def stalled_seconds(self) -> float | None:
        return job_stalled_seconds((node.ranks, node.stalled_seconds) for node in self.running())

    def stand_in_for(self, peer: NodeStatus) -> NodeEvidence:
        if peer.outcome:
            return stand_in(peer.host, peer.ranks, "ended")
        return stand_in(peer.host, peer.ranks, "lost" if self.is_gone(peer) else "late")

    def answer(self, request: str | None, evidence: NodeEvidence) -> None:
        with contextlib.suppress(OSError):  # The leader's report will say that it is missing.
            self._write("answer", Answer(request=request, evidence=evidence))

    def evidence_of(self, peer: NodeStatus, request: str) -> NodeEvidence | None:
        assert self._folder
        with contextlib.suppress(OSError, ValidationError):
            answer = Answer.model_validate_json((self._folder / f"{peer.name}.answer").read_bytes())
            if answer.request == (None if peer.outcome else request):
                return answer.evidence
        return None

    def answer_profile(self, answer: Profiled) -> None:
        with contextlib.suppress(OSError):
            self._write("profile", answer)

    def profile_of(self, peer: NodeStatus, order: str) -> NodeProfile | None:
        assert self._folder
        with contextlib.suppress(OSError, ValidationError):
            path = self._folder / f"{peer.name}.profile"
            answer = Profiled.model_validate_json(path.read_bytes())
            return answer.profile if answer.order == order else None
        return None

    def leave(self) -> None:
        self.me.left = True
        self._read -= self._reading_interval
        self.exchange()
        all_left = all(sighting.member.left for sighting in self._sightings.values())
        if self._folder and len(self._sightings) + 1 >= self._size and all_left:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, kind: str, content: Message) -> None:
        assert self._folder
        path = self._folder / f"{self.me.name}.{kind}"
        replace_file(path, content.model_dump_json(exclude_defaults=True).encode(), self._folder)

    def _sight(self, path: Path) -> None:
        try:
            member = NodeStatus.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):  # As over NFS, when it is replaced at that moment.
            return
        sighting = self._sightings.setdefault(member.name, _Sighting(member))
        if member.outcome is None:
            sighting.ran_in = member.attempt
        if sighting.member.beat != member.beat:
            sighting.member, sighting.changed = member, self._listened
            shared = member.ranks_in("running", "waiting") & self.me.ranks_in("running", "waiting")
            if shared and member.attempt == self.me.attempt:
                self._strangers.add(member.name)  # The same rank twice: another job after all.
