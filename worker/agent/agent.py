"""The agent's main loop: say how things are, and make them as the service orders."""

import logging
import random
import secrets
import threading
import time
from collections import deque
from pathlib import Path

from httpx import codes

from stagewatch.errors import StagewatchError
from stagewatch.protocol.worker import (
    Assignment,
    AttemptPulse,
    Heartbeat,
    Orders,
    Registration,
    Withheld,
)
from stagewatch.version import VERSION

from ..delivery.link import Away, Link, Refused
from ..delivery.uploader import Uploader
from .attempt import Attempt
from .node import Node
from .pruner import Pruner

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
PARTING_SECONDS = 10
"""How long a leaving worker waits for a server that is away. The spool keeps what is left."""


class Agent:
    def __init__(self, node: Node, link: Link, spool_folder: Path) -> None:
        self._node = node
        self._link = link
        self._incarnation = secrets.token_hex(8)
        self._news = threading.Event()
        self._uploader = Uploader(link, spool_folder, self._news)
        self._pruner = Pruner()
        self._attempts: dict[str, Attempt] = {}
        self._known = deque(self._uploader.pending, maxlen=10_000)
        self._withheld: Withheld | None = None
        self._registered = False
        self._interval = RETRY_SECONDS
        self._kill_at: float | None = None
        self._last_useful = time.monotonic()
        self._failure: StagewatchError | None = None

    def leave(self, *, insist: bool = False) -> None:
        """Save the runs, hand them back, and exit. To insist while they save kills them."""
        self._node.leaving.set()
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._node.stop_timeout
            if any(attempt.running for attempt in list(self._attempts.values())):
                log.info("Leaving once the runs have saved; Ctrl-C now kills them")
        elif insist:
            self._kill_at = time.monotonic()
        self._news.set()

    def run(self) -> None:
        while not self._register():
            if self._kill_at is not None:
                return
            self._wait()
        self._uploader.start()
        while True:
            self._news.clear()
            leaving = self._kill_at is not None
            answered = self._beat(leaving)
            # This follows the heartbeat, so that the service knows why the runs stop.
            if leaving and self._wind_down(answered):
                break
            self._wait()
        self._node.reserves.close()
        if self._failure:
            raise self._failure

    def _wait(self) -> None:
        # The jitter keeps workers that started together from calling together.
        self._news.wait(self._interval * random.uniform(0.9, 1.1))

    def _register(self) -> bool:
        node = self._node
        registration = Registration(
            name=node.name,
            incarnation=self._incarnation,
            host=node.host,
            address=node.address,
            slots=node.slots.count,
            gpus=[device.model for device in node.slots.devices],
            checkpoint_root=str(node.checkpoint_root),
            version=VERSION,
            only_run=node.only_run,
        )
        try:
            self._link.register(registration)
        except Away:
            return False
        except Refused as refusal:
            raise self._explained(refusal) from refusal
        self._registered = True
        kind = "GPU" if node.slots.devices else "CPU"
        log.info(
            "Worker %s has %d %s slots for %s", node.name, node.slots.count, kind, self._link.url
        )
        return True

    def _beat(self, leaving: bool) -> bool:
        pending = self._uploader.pending
        self._attempts = {
            attempt_id: attempt
            for attempt_id, attempt in self._attempts.items()
            if attempt_id in pending or attempt.running
        }
        pulses = {attempt_id: attempt.pulse for attempt_id, attempt in self._attempts.items()}
        node = self._node
        self._withheld = node.withholding.look(node.host, node.slots.faults)
        heartbeat = Heartbeat(
            withheld=self._withheld,
            incarnation=self._incarnation,
            attempts=[pulses.get(each) or AttemptPulse(attempt_id=each) for each in pending],
            leaving=leaving,
            pruned=self._pruner.done,
            reserves=node.reserves.attempts(),
        )
        try:
            if self._failure or not (self._registered or self._register()):
                return False
            orders = self._link.beat(heartbeat)
        except Away:
            return False
        except StagewatchError as error:
            self._on_refusal(error)
            return False
        self._pruner.forget(heartbeat.pruned)
        self._obey(orders)
        return True

    def _on_refusal(self, error: StagewatchError) -> None:
        status = error.status if isinstance(error, Refused) else None
        if status == codes.NOT_FOUND:
            self._registered = False
        elif status in (codes.UNAUTHORIZED, codes.FORBIDDEN, codes.CONFLICT, None):
            self._failure = self._explained(error) if isinstance(error, Refused) else error
            if status == codes.CONFLICT:
                self._uploader.close()
                self._kill_at = time.monotonic()
            self.leave()
        else:
            log.warning("The server refused a heartbeat: %s", error)

    def _obey(self, orders: Orders) -> None:
        self._interval = self._uploader.interval = orders.interval
        self._pruner.order(orders.prune)
        self._node.reserves.drop(orders.drop_reserves)
        assigned = {assignment.attempt_id: assignment for assignment in orders.assignments}
        for attempt_id, attempt in self._attempts.items():
            attempt.obey(assigned.get(attempt_id) or Assignment(attempt_id=attempt_id, want="kill"))
        for attempt_id, assignment in assigned.items():
            if attempt_id not in self._attempts and attempt_id not in self._known:
                self._take_on(assignment)
        if orders.dismissed and self._kill_at is None:
            log.info("Run %s needs this worker no more", self._node.only_run)
            self.leave()
        if self._node.only_run and self._withheld and self._withheld.slots:
            self.leave()  # Its run can go on only in another allocation.

    def _take_on(self, assignment: Assignment) -> None:
        attempt_id, lease = assignment.attempt_id, assignment.lease
        if assignment.want != "run":
            self._uploader.abandon(attempt_id)
        elif lease is None or self._node.leaving.is_set() or self._busy(lease.slots):
            return
        else:
            self._attempts[attempt_id] = Attempt(
                attempt_id, lease, self._node, self._link, self._uploader, self._news
            )
        self._known.append(attempt_id)

    def _busy(self, slots: list[int]) -> bool:
        """After a partition, the service may lease slots whose old ranks are still being killed."""
        taken = [attempt.lease.slots for attempt in self._attempts.values() if attempt.running]
        taken.append(self._withheld.slots if self._withheld else [])
        taken.append(list(self._node.withholding.in_doubt()))
        return any(set(slots).intersection(others) for others in taken)

    def _wind_down(self, answered: bool) -> bool:
        """Stop the runs, and say whether the agent may exit."""
        assert self._kill_at is not None
        now = time.monotonic()
        self._interval = min(self._interval, RETRY_SECONDS)
        running = [attempt for attempt in self._attempts.values() if attempt.running]
        for attempt in running:
            if now >= self._kill_at:
                attempt.kill()
            else:
                attempt.stop()
        if running or (answered and now < self._kill_at):
            self._last_useful = now
        if running:
            return False
        given_up = self._failure is not None or now > self._last_useful + PARTING_SECONDS
        return given_up or not self._uploader.pending

    def _explained(self, refusal: Refused) -> StagewatchError:
        server = f"the server at {self._link.url}"
        if refusal.status == codes.UNAUTHORIZED:
            fault = "does not accept this token" if self._link.token else "needs a token"
            return StagewatchError(
                f"{server} {fault}; set STAGEWATCH_TOKEN to one that it gave for the role worker"
            )
        if refusal.status == codes.CONFLICT and self._registered:
            return StagewatchError(
                f"another worker has registered as {self._node.name!r}; give each its own --name"
            )
        return StagewatchError(f"{server} refused worker {self._node.name!r}: {refusal}")
