"""Guards one launch: notices a stall, gathers every node's evidence, and says when to act."""

import os
import secrets
import time

from stagewatch.diagnosis.evidence import Capture
from stagewatch.diagnosis.symptoms import find_symptoms

from .node import NodeWatch
from .report_folder import ReportFolder, say
from .stall import Stall
from .team import Team, last_known, rendezvous_job

ANSWER_SECONDS = 15.0
SETTLE_SECONDS = 1.5
"""A job that dies of its own timeout moves a little first, which is no recovery."""


class Guard:
    def __init__(
        self, node: NodeWatch, team: Team, reports: ReportFolder, kill_after: float
    ) -> None:
        self._node = node
        self._team = team
        self._reports = reports
        self._kill_after = kill_after
        self._stall: Stall | None = None
        self._seen_stalled = 0.0
        self._stalled_seconds = 0.0
        self._answered: str | None = None
        self._warned: set[str] = set()

    def look(self) -> bool:
        """Call it about twice a second. True for a confirmed hang."""
        stalled = self._pulse()
        self._warn()
        if self._team.peer_has("hung"):
            return True
        leader = self._team.running()[0]
        if leader is not self._team.me:
            if leader.request not in (None, self._answered):
                self._answered = leader.request
                self._team.answer(leader.request, self._node.capture())
            return False
        if stalled is None or stalled < self._stalled_seconds:
            self._moved(settled=stalled is not None)
            return False
        self._seen_stalled, self._stalled_seconds = time.monotonic(), stalled
        self._stall = self._stall or Stall(self._reports, self._kill_after)
        if self._stall.wants_capture and (capture := self._capture(stalled)):
            self._stall.add(capture, self._node.roster.world_size)
        return self._stall.confirmed

    def finish(self, succeeded: bool) -> None:
        """The job has exited by itself."""
        self._pulse()
        self._warn()
        if self._stall:
            self._stall.recover() if succeeded else self._stall.abandon()
        if self._team.joined:
            self._team.answer(None, self._node.capture())

    def _pulse(self) -> float | None:
        me = self._team.me
        me.ranks, me.stalled_seconds = self._node.pulse(), self._node.stalled_seconds()
        if not self._team.joined and (probed := next(iter(self._node.roster.ranks.values()), None)):
            job = rendezvous_job(probed.note(0), watching_one_rank="RANK" in os.environ)
            if job:
                self._team.join(job)
        self._team.exchange()
        return self._team.stalled_seconds()

    def _warn(self) -> None:
        notices = self._node.warnings()
        if peers := self._team.in_attempt():
            pulses = [pulse for member in (self._team.me, *peers) for pulse in member.ranks]
            own = self._node.roster.ranks.keys()
            notices += [notice for notice in find_symptoms(pulses) if own & notice.data["ranks"]]
        for notice in notices:
            if notice.data["key"] not in self._warned:
                self._warned.add(notice.data["key"])
                say(f"warning: {notice.message}")

    def _moved(self, settled: bool) -> None:
        settled = settled or time.monotonic() - self._seen_stalled > SETTLE_SECONDS
        if self._stall and settled:
            self._stall.abandon() if self._node.first_crash() else self._stall.recover()
        if settled:
            self._stall, self._stalled_seconds = None, 0.0

    def _capture(self, stalled_before: float) -> Capture | None:
        """None if the job moved meanwhile: such evidence is of no one moment."""
        team = self._team
        team.me.request = request = secrets.token_hex(8)
        team.exchange()
        own = self._node.capture()
        deadline = time.monotonic() + ANSWER_SECONDS
        answers = {}
        while True:
            stalled, peers = self._pulse(), team.in_attempt()
            for peer in peers:
                if peer.name not in answers and (evidence := team.evidence_of(peer, request)):
                    answers[peer.name] = evidence
            awaited = [p for p in peers if p.name not in answers and not team.is_gone(p)]
            if not awaited or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        team.me.request = None
        if stalled is None or stalled < stalled_before or team.peer_has("hung"):
            return None
        if team.joined and not peers:
            own.notes.append(f"No other node's `watch` keeps its reports in {self._reports.path}.")
        others = [answers.get(peer.name) or last_known(peer) for peer in peers]
        return Capture(stalled_seconds=stalled, nodes=[own, *others])
