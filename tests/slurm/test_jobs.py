"""Runs and guarded jobs on a real Slurm of two nodes."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from stagewatch.slurm.controller import seconds
from tests.e2e.runs import (
    DEADLINE,
    cluster_of,
    losses,
    processes_of,
    rank_pids,
    rest,
    script_spec,
    trainer_spec,
    until,
)
from tests.support.cluster import stagewatch
from tests.support.slurm import running_slurm
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.slurm

COUNTS_UNTIL_STOPPED = """
    saved = pathlib.Path(os.environ["STAGEWATCH_CHECKPOINT_DIR"], "step")
    step = int(saved.read_text()) if saved.exists() else 0
    while not stagewatch.should_stop():
        step += 1
        stagewatch.log(step=step, loss=1 / step)
        time.sleep(0.1)
    saved.write_text(str(step))
"""
HANGS_ON_ITS_FIRST_TRY = """
import os, pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo")
first_try = not list(pathlib.Path("reports").glob("*.json"))
for step in range(8):
    if not (first_try and dist.get_rank() == 3 and step == 4):
        dist.all_reduce(torch.ones(64))
    dist.barrier()
pathlib.Path(f"done-{dist.get_rank()}").write_text(os.environ["SLURM_JOB_ID"])
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def daemons():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(daemons, tmp_path):
    yield daemons
    daemons.clear()
    for output in tmp_path.glob("*.out"):
        print(output.read_text())


@pytest.fixture
def cluster(slurm, tmp_path):
    with cluster_of(tmp_path, {}, quarantine_after=1) as cluster:
        cluster.environment |= slurm.environment
        yield cluster
        slurm.clear()


def submit(cluster, spec, *options):
    file = cluster.folder / "run.json"
    file.write_text(json.dumps(spec))
    done = cluster.cli("slurm", file, "--json", *options, cwd=cluster.folder)
    assert done.returncode == 0, done.stderr
    job = re.search(r"Slurm job (\d+)", done.stderr)[1]
    return cluster.client.run(json.loads(done.stdout)["id"]), job


def ended(slurm, job):
    wait_for(lambda: job not in slurm.call("squeue", "-h", "-o", "%i").split(), "the job's end")
    return slurm.field(job, "State")


def test_a_pipeline_runs_across_both_nodes_and_its_workers_leave(slurm, cluster, tmp_path):
    client = cluster.client
    spec = trainer_spec(tmp_path, {"trainer.stop.steps": 30})
    run, job = submit(cluster, spec, "-N", 2, "-p", "main", "-A", "lab", "--", "--comment=ours")
    rank_pids(client, run, 2)
    commands = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if cluster.token in command]
    rest(client, run)
    assert {rank.host for rank in client.ranks(run)} == {"n1", "n2"}
    assert list(losses(client, run)) == list(range(1, 31))
    assert ended(slurm, job) == "COMPLETED"
    assert (slurm.field(job, "Account"), slurm.field(job, "Comment")) == ("lab", "ours")
    assert processes_of(run) == []


@pytest.mark.usefixtures("paced")
def test_before_the_time_limit_a_run_saves_and_requeues_and_scancel_ends_it(
    slurm, cluster, tmp_path
):
    client = cluster.client
    endless = {"trainer.stop.steps": 10**6, "trainer.checkpoint.every": 10**6, "max_restarts": 0}
    run, job = submit(cluster, trainer_spec(tmp_path, endless), "-N", 2, "--time", 1)

    def trains_in_time():
        """A busy machine may need more than the minute to start the ranks."""
        if not (step := client.run(run).step) and seconds(slurm.field(job, "TimeLeft")) < 35:
            slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit+=1")
        return step

    until(client, run, trains_in_time, "a step")
    saved = until(
        client, run, lambda: client.attempts(run)[1:] and client.checkpoints(run), "a save"
    )
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    until(client, run, lambda: client.run(run).step > saved[0].step, "new steps")
    assert client.attempts(run)[-1].first_step >= saved[0].step
    assert int(slurm.field(job, "RestartCnt")) >= 1
    slurm.call("scancel", job)
    rest(client, run, "cancelled")
    assert ended(slurm, job) == "CANCELLED"
    steps = list(losses(client, run))
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.usefixtures("paced")
def test_a_preempted_run_saves_and_returns_and_cancel_ends_its_job(slurm, cluster, tmp_path):
    client = cluster.client
    spec = trainer_spec(tmp_path, {"trainer.parallel.pipeline": 1, "trainer.stop.steps": 10**6})
    spec["trainer"]["checkpoint"]["every"] = 10**6
    run, job = submit(cluster, spec | {"max_restarts": 0})
    until(client, run, lambda: client.run(run).step > 3, "some steps")
    slurm.call("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", os.devnull, "--wrap", "true")
    until(client, run, lambda: client.attempts(run)[-1].first_step, "a resumed attempt")
    assert slurm.field(job, "RestartCnt") == "1"
    assert cluster.cli("cancel", run.id).returncode == 0
    assert ended(slurm, job) == "COMPLETED"


def test_a_job_moves_off_a_quarantined_node(slurm, cluster, tmp_path):
    client = cluster.client
    spec = script_spec(tmp_path, COUNTS_UNTIL_STOPPED, max_restarts=2, watchdog={"kill_after": 2})
    run, job = submit(cluster, spec)
    until(client, run, lambda: client.run(run).step > 20, "some steps")
    (blamed,) = client.ranks(run)
    os.kill(blamed.pid, signal.SIGSTOP)
    until(client, run, lambda: client.ranks(run)[0].host != blamed.host, "another node")
    assert slurm.call("squeue", "-h", f"--jobs={job}", "-o", "%x") == blamed.host


def test_when_one_worker_is_stopped_the_run_saves_and_its_job_requeues(slurm, cluster, tmp_path):
    client = cluster.client
    cluster.environment |= {"SBATCH_EXPORT": "NONE", "SQUEUE_PARTITION": "urgent"}  # A profile's.
    spec = script_spec(tmp_path, COUNTS_UNTIL_STOPPED, nodes=2)
    run, job = submit(cluster, spec)
    until(client, run, lambda: client.run(run).step > 3, "some steps")
    ancestors = psutil.Process(rank_pids(client, run, 2)[1]).parents()
    next(process for process in ancestors if "--run" in process.cmdline()).terminate()
    until(client, run, lambda: slurm.field(job, "RestartCnt") == "1", "a requeue")
    (saved,) = cluster.home.glob("checkpoints/*/script/step")
    assert int(saved.read_text()) > 3


@pytest.mark.parametrize("side", ["slurm", "stagewatch"])
def test_cancelling_a_pending_job_on_either_side_cancels_both(slurm, cluster, tmp_path, side):
    run, job = submit(cluster, script_spec(tmp_path, "pass"), "--", "--hold")
    if side == "slurm":
        slurm.call("scancel", job)
    else:
        assert cluster.cli("cancel", run.id).returncode == 0
    rest(cluster.client, run, "cancelled")
    assert ended(slurm, job) == "CANCELLED"


def test_a_run_is_cancelled_from_a_machine_that_slurm_does_not_serve(cluster, tmp_path):
    run = cluster.client.submit(script_spec(tmp_path, "pass"), dedicated=True)
    (tmp_path / "empty.conf").touch()
    cluster.environment["SLURM_CONF"] = str(tmp_path / "empty.conf")
    done = cluster.cli("cancel", run.id)
    assert (done.returncode, done.stderr[:8]) == (0, "warning:")
    assert cluster.client.run(run).state == "cancelled"


def test_what_sbatch_refuses_leaves_no_run_waiting(cluster, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(script_spec(tmp_path, "pass")))
    done = cluster.cli("slurm", tmp_path / "run.json", "--partition", "nowhere")
    assert done.returncode == 2
    assert "invalid partition" in done.stderr
    assert [run.state for run in cluster.client.runs()] == ["cancelled"]


def test_watch_under_srun_makes_one_report_and_restarts_all_nodes(slurm, tmp_path):
    (tmp_path / "train.py").write_text(HANGS_ON_ITS_FIRST_TRY)
    torchrun = (
        f"{Path(sys.executable).with_name('torchrun')} --nnodes 2 --node-rank $SLURM_NODEID "
        f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} train.py"
    )
    watch = stagewatch("watch", "--restarts", 1, "--report-dir", "reports", "--")
    srun = shlex.join(["srun", *watch, "sh", "-c", f"GLOO_SOCKET_IFNAME=lo exec {torchrun}"])
    sbatch = ["sbatch", "--parsable", "--wait", "-N2", "--ntasks-per-node=1", "--wrap", srun]
    job = slurm.call(*sbatch, cwd=tmp_path, timeout=DEADLINE)
    (file,) = (tmp_path / "reports").glob("*.json")
    report = json.loads(file.read_text())
    assert (report["cause"], report["confidence"]) == ("collective_mismatch", "proven")
    assert [(culprit["rank"], culprit["host"]) for culprit in report["culprits"]] == [(3, "n2")]
    assert sorted(victim["rank"] for victim in report["victims"]) == [0, 1, 2]
    assert [done.read_text() for done in tmp_path.glob("done-*")] == [job] * 4
