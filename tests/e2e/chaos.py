"""One run across two workers, with faults dealt to it in a seeded order."""

import os
import random
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass

from tests.e2e.proxy import Proxy
from tests.e2e.runs import (
    DEADLINE,
    cluster_of,
    losses,
    processes_of,
    rest,
    story,
    trainer_spec,
    until,
)
from tests.support.waiting import wait_for

WORKERS = ("w1", "w2")
WORKER_TIMEOUT = 12
FAULTS = ("kill_server", "kill_agent", "kill_rank", "cut_briefly", "cut_until_lost")
HARMLESS = ("kill_server", "cut_briefly")


@dataclass
class Blow:
    fault: str
    restarts: int
    seconds: float
    """From the fault until the run was past the furthest step that it had reached."""


@dataclass
class Result:
    blows: list[Blow]
    steps: int
    losses: dict[int, float]
    undisturbed: dict[int, float]
    leftovers: list[str]


def run_chaos(folder, faults, seed, on_blow=lambda blow: None):
    """Deal the faults, each kind equally often, then finish the run and repeat it in peace."""
    dice = random.Random(seed)
    order = [FAULTS[number % len(FAULTS)] for number in range(faults)]
    dice.shuffle(order)
    with ExitStack() as stack:
        cluster = stack.enter_context(
            cluster_of(folder, {}, worker_timeout=WORKER_TIMEOUT, start_grace=WORKER_TIMEOUT)
        )
        proxies = {name: stack.enter_context(Proxy(cluster.port)) for name in WORKERS}
        client = cluster.client
        # How many steps pass during the faults depends on the machine, so the end is set later.
        spec = trainer_spec(folder, {"trainer.stop.steps": 10**6, "max_restarts": faults})
        run = client.submit(spec)
        chaos = Chaos(cluster, proxies, run, dice)
        blows = []
        for fault in order:
            blows.append(chaos.deal(fault))
            on_blow(blows[-1])

        client.pause(run)
        steps = rest(client, run, "paused").step + 10
        client.resume(run, {"trainer.stop.steps": steps})
        rest(client, run)
        leftovers = [" ".join(process.cmdline()) for process in processes_of(run)]
        calm = client.submit(spec, {"trainer.stop.steps": steps})
        calm = rest(client, calm, timeout=DEADLINE + steps)
        assert calm.attempt == 1, story(client, calm)
        return Result(blows, steps, losses(client, run), losses(client, calm), leftovers)


class Chaos:
    def __init__(self, cluster, proxies, run, dice):
        self.cluster, self.client = cluster, cluster.client
        self.proxies, self.run, self.dice = proxies, run, dice
        for name in WORKERS:
            self._start(name)
        until(self.client, run, lambda: self.client.checkpoints(run), "a checkpoint")

    def deal(self, fault):
        time.sleep(self.dice.uniform(0, 0.5))  # To land anywhere in a step or a save.
        before, began = self.client.run(self.run), time.monotonic()
        getattr(self, fault)(self.dice.choice(WORKERS))
        if fault not in HARMLESS:
            self._until(lambda run: run.attempt > before.attempt, "a restart")
            self._until(lambda run: run.state == "running", "the new attempt")
        furthest = max(before.step, self.client.run(self.run).step)
        self._until(lambda run: run.state == "running" and run.step > furthest, "progress")
        restarts = self.client.run(self.run).attempt - before.attempt
        return Blow(fault, restarts, time.monotonic() - began)

    def kill_server(self, _worker):
        self.cluster.server.kill()
        self.cluster.server.wait()
        self.cluster.start_server()

    def kill_agent(self, worker):
        self.cluster.workers[worker].kill()
        self.cluster.workers[worker].wait()
        self._start(worker)

    def kill_rank(self, worker):
        (pid,) = [rank.pid for rank in self.client.ranks(self.run) if rank.worker == worker]
        os.kill(pid, signal.SIGKILL)

    def cut_briefly(self, worker):
        self.proxies[worker].cut = True
        time.sleep(self.dice.uniform(0.5, 2))
        self.proxies[worker].cut = False

    def cut_until_lost(self, worker):
        """A cut alone never ends a job that trains on, so the other node fails meanwhile.

        The worker returns with metrics and checkpoints of an attempt that is superseded.
        """
        attempt = self.client.run(self.run).attempt
        self.proxies[worker].cut = True
        time.sleep(self.dice.uniform(0.5, 2))
        self.kill_rank(next(other for other in WORKERS if other != worker))
        wait_for(lambda: self.client.attempts(self.run)[attempt - 1].ended_at, "the worker's loss")
        self.proxies[worker].cut = False

    def _start(self, worker):
        self.cluster.start_worker(worker, 1, url=self.proxies[worker].url)

    def _until(self, holds, what):
        until(self.client, self.run, lambda: holds(self.client.run(self.run)), what)
