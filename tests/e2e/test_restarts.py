"""Restarts from snapshots and standbys, with a real server and workers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from stagewatch.protocol.job import JOB_DIR_VARIABLE
from tests.e2e.runs import (
    cluster_of,
    losses,
    printed,
    processes_of,
    rank_pids,
    rest,
    script_spec,
    standby_of,
    story,
    trainer_spec,
    until,
)
from tests.support.waiting import wait_for

ENDLESS = {"trainer.stop.steps": 10**6, "trainer.optimizer.decay": "constant"}
SNAPSHOTS = {"trainer.checkpoint": {"snapshot_every": 1, "every": 10**6}}


def snapshots_of(worker):
    found = []
    for link in Path(f"/proc/{worker.pid}/fd").iterdir():
        with suppress(OSError):
            if "memfd:stagewatch-snapshot" in os.readlink(link):
                found.append(link.stat().st_size)
    return found


def until_it_trains(client, run, attempt):
    def trains():
        last = client.attempts(run)[attempt - 1 :]
        return last and last[0].first_step is not None and last[0].last_step

    until(client, run, lambda: (trains() or 0) > 0, f"a step of attempt {attempt}")
    step = client.run(run).step
    until(client, run, lambda: client.run(run).step > step + 3, "more steps")


@pytest.mark.slow
@pytest.mark.usefixtures("paced")
def test_a_killed_rank_costs_a_step_and_nothing_is_left_afterwards(tmp_path):
    with cluster_of(tmp_path, {"w1": 1, "w2": 1}) as cluster:
        client, workers = cluster.client, cluster.workers.values()
        run = client.submit(trainer_spec(tmp_path, ENDLESS | SNAPSHOTS))
        until_it_trains(client, run, 1)
        warm, cold = (wait_for(lambda w=w: standby_of(w), "a standby") for w in workers)
        cold.kill()
        os.kill(rank_pids(client, run, 2)[1], signal.SIGKILL)
        until_it_trains(client, run, 2)

        rank = psutil.Process(rank_pids(client, run, 2)[0])
        assert rank.ppid() == warm.pid, story(client, run)
        variables = rank.environ()
        assert [variables[name] for name in ("RANK", "STAGEWATCH_ATTEMPT")] == ["0", "2"]
        assert variables["STAGEWATCH_CHECKPOINT_DIR"].endswith("attempt-2")
        assert rank.cwd() == str(tmp_path)
        assert sum("starting at step" in line for line in printed(client, run)) == 2
        rank.kill()
        until_it_trains(client, run, 3)

        standbys = [wait_for(lambda w=w: standby_of(w), "a standby") for w in workers]
        folders = [Path(process.environ()[JOB_DIR_VARIABLE]) for process in standbys]
        assert [len(snapshots_of(worker)) for worker in workers] == [2, 2]
        client.pause(run)
        steps = rest(client, run, "paused").step
        wait_for(lambda: not any(map(snapshots_of, workers)), "the memory to be freed")
        wait_for(lambda: not any(map(Path.exists, folders)), "the standbys to end")
        assert not any(process.is_running() for process in standbys)
        assert processes_of(run) == []

        first, second, third = client.attempts(run)
        assert "rank 1 " in first.reason
        assert "rank 0 " in second.reason
        assert all("killed by SIGKILL" in attempt.reason for attempt in (first, second))
        assert first.last_step - second.first_step in (0, 1), story(client, run)
        assert second.last_step - third.first_step in (0, 1), story(client, run)
        changes = ENDLESS | {"trainer.stop.steps": steps, "max_restarts": 0}
        calm = rest(client, client.submit(trainer_spec(tmp_path, changes)))
        assert losses(client, run) == losses(client, calm)


@pytest.mark.slow
@pytest.mark.usefixtures("paced")
def test_a_cancel_and_the_agents_death_free_the_memory_and_end_the_standby(tmp_path):
    with cluster_of(tmp_path, {"w1": 1}) as cluster:
        client, worker = cluster.client, cluster.workers["w1"]
        changes = ENDLESS | SNAPSHOTS | {"trainer.parallel.pipeline": 1}
        for end in (client.cancel, lambda _: worker.kill()):
            run = client.submit(trainer_spec(tmp_path, changes))
            until_it_trains(client, run, 1)
            standby = wait_for(lambda: standby_of(worker), "a standby")
            folder = Path(standby.environ()[JOB_DIR_VARIABLE])
            assert min(snapshots_of(worker)) > 100_000
            end(run)
            wait_for(lambda folder=folder: not folder.exists(), "the standby's end")
            wait_for(lambda run=run: not processes_of(run), "the ranks' end")
            assert not standby.is_running()
            wait_for(lambda: worker.poll() or not snapshots_of(worker), "the memory to be freed")


WORKER_WITH_GPUS = """
import runpy
from stagewatch.worker.agent import gpu_health, serving
from stagewatch.worker.agent.slots import Device

serving.installed_gpus = lambda: [Device(str(n), f"GPU-{__file__}-{n}", "Mock") for n in range(3)]
gpu_health.COMMAND[1:] = ["-S", "-c", '''
import json, os, time
time.sleep(1)
sick = os.environ["CUDA_VISIBLE_DEVICES"].endswith("1")
print(json.dumps({"fault": "it is wrong" if sick else None}))
''']
runpy.run_module("stagewatch", run_name="__main__")
"""
FAILS_ON_A_GPU = """
    print("on", os.environ["CUDA_VISIBLE_DEVICES"])
    if os.environ["STAGEWATCH_ATTEMPT"] == "1" and rank == 1:
        raise RuntimeError("CUDA error: unknown error")
    time.sleep(60 * (os.environ["STAGEWATCH_ATTEMPT"] == "1"))
"""


@pytest.mark.slow
def test_a_gpu_that_fails_its_check_is_withheld_and_the_run_takes_a_spare(tmp_path):
    (program := tmp_path / "worker_with_gpus.py").write_text(WORKER_WITH_GPUS)
    with cluster_of(tmp_path, {}) as cluster:
        client, variables = cluster.client, cluster.environment | {"CUDA_VISIBLE_DEVICES": "0,1,2"}
        command = [sys.executable, "-P", program, "worker", "--address", "127.0.0.1"]
        with subprocess.Popen(command, env=variables) as worker:
            try:
                run = client.submit(script_spec(tmp_path, FAILS_ON_A_GPU, 2, max_restarts=1))
                rest(client, run)
                (seen,) = client.workers()
            finally:
                worker.kill()
        assert printed(client, run, rank=1)[0] == "on 0,1"
        assert [line for line in printed(client, run, rank=1) if line[:3] == "on "][1:] == [
            "on 0,2"
        ]
        assert "slot 1 withheld: GPU 1 failed its check: it is wrong" in seen.reason
        assert seen.free_slots == 2
        assert any(event.kind == "gpu_check" for event in client.events(run))
