"""Workers that start, leave and die, and runs that span two of them."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.e2e.runs import (
    DEADLINE,
    QUICK,
    cluster_of,
    losses,
    printed,
    processes_of,
    rank_pids,
    rest,
    script_spec,
    trainer_spec,
    until,
    until_printed,
)
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

COUNTS_UNTIL_TOLD = """
    import subprocess
    subprocess.Popen(["setsid", "sleep", "600"])
    saved = pathlib.Path(os.environ["STAGEWATCH_CHECKPOINT_DIR"], "step")
    step = int(saved.read_text()) if saved.exists() else 0
    while not stagewatch.should_stop() and not os.path.exists("enough"):
        step += 1
        stagewatch.log(step=step, loss=1 / step)
        print(step)
        time.sleep(0.05)
    saved.write_text(str(step))
"""


def spooled(cluster):
    files = cluster.home.glob("workers/*/spool/*/*")
    return b"".join(file.read_bytes() for file in files)


def test_a_worker_waits_for_its_server_but_not_with_a_bad_token(tmp_path):
    with Cluster(tmp_path, **QUICK) as cluster:
        cluster.server.kill()
        cluster.start_worker("early", home=tmp_path / "new")
        impostor = cluster.start_worker("impostor", token="not-the-token")
        wait_for(lambda: cluster.output().count("Waiting for the server") == 2, "the workers")
        cluster.start_server()
        assert impostor.wait(DEADLINE) != 0
        said = (tmp_path / "impostor.log").read_text()
        assert "does not accept this token; set STAGEWATCH_TOKEN" in said
        assert "Traceback" not in said
        assert [worker.name for worker in wait_for(cluster.client.workers, "one")] == ["early"]
        assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_killed_agent_leaves_no_orphan_and_its_successor_delivers_its_spool(tmp_path):
    with cluster_of(tmp_path, {"w1": 1}) as cluster:
        client = cluster.client
        run = client.submit(script_spec(tmp_path, COUNTS_UNTIL_TOLD, max_restarts=1))
        until_printed(client, run, "1")
        step = client.run(run).step
        cluster.server.kill()
        wait_for(lambda: b'"%d"' % (step + 40) in spooled(cluster), "training without a server")
        cluster.workers["w1"].kill()
        wait_for(lambda: not processes_of(run), "the end of the job's processes")

        (tmp_path / "enough").touch()
        cluster.start_server()
        cluster.start_worker("w1", 1)
        assert rest(client, run).attempt == 2
        lines = printed(client, run)
        assert len(lines) >= step + 40
        assert lines == [str(number) for number in range(1, len(lines) + 1)]
        wait_for(lambda: not list(cluster.home.glob("workers/*/spool/*")), "an empty spool")


@pytest.mark.slow
def test_sigterm_saves_and_requeues_at_no_cost_in_restarts(tmp_path):
    with cluster_of(tmp_path, {"w1": 1}) as cluster:
        client = cluster.client
        run = client.submit(script_spec(tmp_path, COUNTS_UNTIL_TOLD, max_restarts=0))
        until_printed(client, run, "2")
        cluster.workers["w1"].terminate()
        assert cluster.workers["w1"].wait(DEADLINE) == 0
        assert processes_of(run) == []
        left = client.wait(run, ["queued"], timeout=DEADLINE)
        assert left.state == "queued"

        cluster.start_worker("w2", 1)
        until_printed(client, run, str(left.step + 2))
        (tmp_path / "enough").touch()
        run = rest(client, run)
        assert printed(client, run) == [str(number) for number in range(1, run.step + 1)]


@pytest.mark.slow
@pytest.mark.usefixtures("paced")
def test_a_worker_for_one_run_saves_when_all_get_sigterm_and_leaves_when_dismissed(tmp_path):
    with cluster_of(tmp_path, {}) as cluster:
        client = cluster.client
        changes = {"trainer.parallel.pipeline": 1, "trainer.stop.steps": 10**6, "max_restarts": 0}
        changes["trainer.checkpoint.every"] = 10**6
        run = client.submit(trainer_spec(tmp_path, changes), dedicated=True)
        worker = cluster.start_worker("first", 1, ["--run", run.id])
        until(client, run, lambda: client.run(run).step, "a step")
        for process in [*processes_of(run), psutil.Process(worker.pid)]:
            process.terminate()
        assert worker.wait(DEADLINE) == 0
        left = client.wait(run, ["queued"], timeout=DEADLINE)
        assert [checkpoint.step for checkpoint in client.checkpoints(run)] == [left.step]

        worker = cluster.start_worker("second", 1, ["--run", run.id])
        until(client, run, lambda: client.run(run).state == "starting", "the next attempt")
        client.cancel(run)
        assert worker.wait(DEADLINE) == 0
        assert processes_of(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("setup", [[], ["echo ready", "sleep 600"]], ids=["running", "setup"])
def test_a_script_that_a_preemption_ends_has_neither_failed_nor_finished(tmp_path, setup):
    source = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        print("ready")
        time.sleep(600)
    """
    with cluster_of(tmp_path, {}) as cluster:
        client = cluster.client
        run = client.submit(script_spec(tmp_path, source, setup=setup), dedicated=True)
        worker = cluster.start_worker("first", 1, ["--run", run.id])
        until_printed(client, run, "ready", rank=None)
        cluster.server.kill()  # So that the end may arrive before the worker says that it leaves.
        for process in [*processes_of(run), worker]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert worker.wait(DEADLINE) == 0
        cluster.start_server()
        cluster.start_worker("first", 1, ["--run", run.id])
        wait_for(lambda: client.attempts(run)[0].ended_at, "the attempt's end")
        assert client.attempts(run)[0].result == "requeue"


@pytest.mark.slow
def test_a_second_worker_with_the_same_name_ends_the_first(tmp_path):
    with cluster_of(tmp_path, {"twin": 1}) as cluster:
        first = cluster.workers["twin"]
        run = cluster.client.submit(script_spec(tmp_path, COUNTS_UNTIL_TOLD))
        until_printed(cluster.client, run, "1")
        cluster.start_worker("twin", 1, home=tmp_path / "elsewhere")
        assert first.wait(DEADLINE) != 0
        assert "another worker has registered as 'twin'" in cluster.output()
        assert processes_of(run) == []


@pytest.mark.slow
def test_a_pipeline_spans_two_workers_and_moves_off_one_that_is_drained(tmp_path):
    with cluster_of(tmp_path, {"w1": 1, "w2": 1}) as cluster:
        client = cluster.client
        run = client.submit(trainer_spec(tmp_path, {"max_restarts": 0}))
        rank_pids(client, run, 2)
        assert sorted(rank.worker for rank in client.ranks(run)) == ["w1", "w2"]
        until(client, run, lambda: client.run(run).step, "a step")
        client.request("POST", "/v1/workers/w2/drain", requeue=True)
        cluster.start_worker("w3", 1)
        run = rest(client, run)
        first, second = client.attempts(run)
        assert sorted(second.workers) == ["w1", "w3"]
        assert second.first_step == first.last_step
        assert list(losses(client, run)) == list(range(1, 201))


# No test can put a process into state D. This worker's kills pass over those named `stuck`, and
# its job stops the keeper, which would kill them all the same.
CANNOT_KILL = """
import runpy
from stagewatch.worker.watchdog import keeper, kept_job
send, kept_job.UNKILLABLE_SECONDS = keeper.send, 4
keeper.send = lambda pids, number: send((p for p in pids if pids[p].name != "stuck"), number)
runpy.run_module("stagewatch", run_name="__main__")
"""


@pytest.mark.slow
def test_a_process_that_cannot_be_killed_costs_its_slot_and_not_the_run(tmp_path):
    (tmp_path / "stuck").symlink_to(shutil.which("sleep"))
    sticks = "./stuck 600 & sleep 1; kill -STOP $PPID; echo $PPID; wait"
    setup = [f"if [ $STAGEWATCH_ATTEMPT = 1 ]; then {sticks}; fi"]
    command = [sys.executable, "-c", CANNOT_KILL, "worker", "--slots", "2"]
    with cluster_of(tmp_path, {}) as cluster, ExitStack() as stack:
        client = cluster.client
        stack.callback(subprocess.Popen(command, env=cluster.environment).kill)
        run = client.submit(script_spec(tmp_path, "", setup=setup))
        keeper = psutil.Process(
            int(until(client, run, lambda: printed(client, run, None), "it")[0])
        )
        stack.callback(lambda: keeper.is_running() and keeper.resume())
        client.cancel(run)
        rest(client, run, "cancelled")
        assert any(event.kind == "unkillable" for event in client.events(run))
        wait_for(lambda: client.workers()[0].free_slots == 1, "one free slot")
        rest(client, client.resume(run))
        assert "slot 0 withheld: process" in client.workers()[0].reason
        keeper.resume()
        wait_for(lambda: client.workers()[0].free_slots == 2, "the slot to come back")


SKIPS_A_COLLECTIVE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(10**6):
        if (rank, step) == (2, int(sys.argv[1])):
            dist.barrier()
        dist.all_reduce(torch.ones(8))
        stagewatch.log(step=step, loss=1)
        time.sleep(0.02)
"""


@pytest.mark.slow
def test_a_hang_across_workers_makes_one_report(tmp_path):
    with cluster_of(tmp_path, {"w1": 2, "w2": 2}) as cluster:
        client = cluster.client
        spec = script_spec(
            tmp_path, SKIPS_A_COLLECTIVE, 2, watchdog={"on_hang": "stop"}, nodes=2, args=["5"]
        )
        run = rest(client, client.submit(spec), "failed")
        (report,) = [report for report in client.reports(run) if report.status == "confirmed"]
        assert (report.cause, report.confidence) == ("collective_mismatch", "proven")
        assert [(party.rank, party.source) for party in report.culprits] == [(2, "dist.barrier()")]
        assert sorted(party.rank for party in report.victims) == [0, 1, 3]
        assert {rank for group in report.stacks for rank in group.ranks} == {0, 1, 2, 3}
        assert processes_of(run) == []


@pytest.mark.slow
def test_a_node_that_never_answers_is_named_and_its_old_ranks_end_when_it_returns(tmp_path):
    with cluster_of(tmp_path, {"w1": 1, "w2": 1}, worker_timeout=10, start_grace=1) as cluster:
        client = cluster.client
        spec = script_spec(
            tmp_path, SKIPS_A_COLLECTIVE, watchdog={"kill_after": 12}, nodes=2, args=["-1"]
        )
        run = client.submit(spec)
        pids = rank_pids(client, run, 2)
        until(client, run, lambda: client.run(run).step > 5, "steps")
        lost = cluster.workers[client.ranks(run)[1].worker]
        for pid in (lost.pid, pids[1]):
            os.kill(pid, signal.SIGSTOP)
        rest(client, run, "failed")
        report = client.reports(run)[-1]
        assert (report.cause, [party.rank for party in report.culprits]) == ("node_lost", [1])
        assert 0 in {rank for group in report.stacks if group.frames for rank in group.ranks}
        lost.send_signal(signal.SIGCONT)
        wait_for(lambda: not processes_of(run), "the end of the superseded ranks")
