"""The built-in trainer, from submission to its end, with a real server and worker."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.e2e.runs import (
    cancel_all,
    cluster_of,
    losses,
    processes_of,
    rank_pids,
    rest,
    trainer_spec,
    until,
)
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    # The worker runs in this folder.
    for name in ("worker", "service", "random"):
        (folder / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    with cluster_of(folder, {"w1": 2}) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    yield cluster.client
    cancel_all(cluster.client)


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return rest(cluster.client, cluster.client.submit(trainer_spec(cluster.folder)))


def test_a_run_trains_and_keeps_its_newest_checkpoints(client, undisturbed):
    curve = losses(client, undisturbed)
    assert list(curve) == list(range(1, 201))
    assert curve[200] < curve[1] - 1
    assert (undisturbed.attempt, client.reports(undisturbed)) == (1, [])
    assert [(rank.rank, rank.stage) for rank in client.ranks(undisturbed)] == [(0, 0), (1, 1)]
    kept = {Path(checkpoint.path) for checkpoint in client.checkpoints(undisturbed)}
    assert sorted(checkpoint.step for checkpoint in client.checkpoints(undisturbed)) == [180, 200]
    wait_for(lambda: set(min(kept).parent.iterdir()) == kept, "the pruning")
    assert processes_of(undisturbed) == []


def test_a_frozen_rank_is_named_and_the_restart_changes_no_loss(cluster, client, undisturbed):
    run = client.submit(trainer_spec(cluster.folder, {"watchdog.kill_after": 3}))
    pids = rank_pids(client, run, 2)
    until(client, run, lambda: client.checkpoints(run), "a checkpoint")
    os.kill(pids[1], signal.SIGSTOP)
    run = rest(client, run)

    (report,) = [report for report in client.reports(run) if report.status == "confirmed"]
    assert report.cause == "rank_frozen"
    assert [(party.rank, party.pid) for party in report.culprits] == [(1, pids[1])]
    assert {rank for group in report.stacks if group.frames for rank in group.ranks} == {0, 1}
    assert run.attempt == 2
    assert client.attempts(run)[1].first_step >= 20
    assert losses(client, run) == losses(client, undisturbed)
    assert processes_of(run) == []


@pytest.mark.parametrize(("text", "says"), [(None, "not exist"), ("Too short.", "too short")])
def test_unusable_data_fails_the_run_plainly_with_no_retry(cluster, client, tmp_path, text, says):
    data = tmp_path / "data.txt"
    if text:
        data.write_text(text)
    changes = {"trainer.data.path": str(data), "trainer.parallel.pipeline": 1}
    run = rest(client, client.submit(trainer_spec(cluster.folder, changes)), "failed")
    assert run.attempt == 1
    assert str(data) in run.reason
    assert says in run.reason
    assert "Traceback" not in run.reason


@pytest.mark.slow
def test_a_paused_run_resumes_in_another_layout(cluster, client, undisturbed):
    run = client.submit(trainer_spec(cluster.folder))
    until(client, run, lambda: client.run(run).step >= 1, "a step")
    client.pause(run)
    paused = rest(client, run, "paused")
    assert max(checkpoint.step for checkpoint in client.checkpoints(run)) == paused.step
    assert processes_of(run) == []
    assert client.workers()[0].free_slots == 2

    client.resume(run, {"trainer.parallel": {"pipeline": 1, "data": 2, "zero": 2}})
    run = rest(client, run)
    assert client.attempts(run)[1].first_step == paused.step
    resumed, expected = losses(client, run), losses(client, undisturbed)
    assert list(resumed) == list(expected)
    # Another layout adds in another order, and training magnifies that rounding step by step.
    for step in range(1, paused.step + 6):
        assert resumed[step] == pytest.approx(expected[step], abs=1e-5)


@pytest.mark.slow
def test_a_rollback_goes_on_from_a_checkpoint_without_the_skipped_data(client, undisturbed):
    run = rest(client, client.rollback(undisturbed, 180, skip_steps=[(186, 188)]))
    before, after = losses(client, undisturbed), losses(client, run)
    assert list(after) == list(range(181, 201))
    assert [step for step in after if after[step] == before[step]] == list(range(181, 186))


@pytest.mark.slow
def test_a_checkpoint_that_the_worker_cannot_see_is_an_error(cluster, client, tmp_path):
    changes = {"trainer.parallel.pipeline": 1, "trainer.checkpoint.dir": str(tmp_path / "mount")}
    run = client.submit(trainer_spec(cluster.folder, changes | {"trainer.stop.steps": 10**6}))
    until(client, run, lambda: client.checkpoints(run), "a checkpoint")
    client.pause(run)
    paused = rest(client, run, "paused")
    shutil.move(tmp_path / "mount", tmp_path / "unmounted")
    client.resume(run)
    failed = rest(client, run, "failed")
    assert f"worker w1 cannot see the checkpoint folder {tmp_path / 'mount'}" in failed.reason
    assert list(losses(client, run)) == list(range(1, paused.step + 1))
