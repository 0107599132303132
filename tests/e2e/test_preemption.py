"""Real runs make room for each other, with a server that is killed meanwhile."""

import json

import pytest

from stagewatch import Client
from tests.e2e.runs import cluster_of, losses, printed, rest, script_spec, trainer_spec, until
from tests.support.postgres import database_url, postgres  # noqa: F401

pytestmark = pytest.mark.slow

SAVES_SLOWLY = """
    here = pathlib.Path(__file__).parent
    saved = pathlib.Path(os.environ["STAGEWATCH_CHECKPOINT_DIR"], "step")
    step = int(saved.read_text()) if saved.exists() else 0
    print("from", step, flush=True)
    while not stagewatch.should_stop() and not (step and saved.exists()):
        step += 1
        stagewatch.log(step=step, loss=1 / step)
        time.sleep(0.05)
    (here / "saving").touch()
    while not (here / "saved").exists():
        time.sleep(0.05)
    saved.write_text(str(step))
"""
URGENT = {"script": {"command": "true"}, "priority": 1}


def test_a_script_is_preempted_across_a_server_restart(tmp_path, database_url):  # noqa: F811
    with cluster_of(tmp_path, {"w": 1}, database_url=database_url) as cluster:
        client = cluster.client
        token = cluster.cli("tokens", "create", "ann", "--max-priority", "0").stdout.strip()
        with Client(cluster.url, token) as ann:
            victim = ann.submit(script_spec(tmp_path, SAVES_SLOWLY) | {"preemptible": True})
        until(client, victim, lambda: client.run(victim).step >= 2, "two steps")
        waiter = client.submit(URGENT)
        until(client, victim, (tmp_path / "saving").exists, "the save")
        cluster.server.kill()
        cluster.server.wait()
        (tmp_path / "saved").touch()
        cluster.start_server()

        waiter, victim = rest(client, waiter), rest(client, victim)
        first, second = client.attempts(victim)
        assert first.result == "preempted"
        assert first.ended_at <= waiter.finished_at <= second.started_at
        assert printed(client, victim) == ["from 0", f"from {first.last_step}"]
        used = json.loads(cluster.cli("usage", "--json").stdout)["items"]
        assert [item["owner"] for item in used] == ["ann", "admin"]
        assert cluster.cli("usage", "--days", "2").stdout.splitlines()[1].startswith("ann ")


@pytest.mark.usefixtures("paced")
def test_the_trainer_loses_no_step(tmp_path):
    changes = {"trainer.parallel.pipeline": 1, "trainer.stop.steps": 10**6, "preemptible": True}
    with cluster_of(tmp_path, {"w": 1}) as cluster:
        client = cluster.client
        victim = client.submit(
            trainer_spec(tmp_path, changes | {"trainer.checkpoint.every": 10**6})
        )
        until(client, victim, lambda: client.run(victim).step >= 2, "two steps")
        rest(client, client.submit(URGENT))
        stopped_at = client.attempts(victim)[0].last_step
        until(client, victim, lambda: client.run(victim).step > stopped_at, "another step")
        assert client.attempts(victim)[1].first_step == stopped_at
        steps = list(losses(client, victim))
        assert steps == list(range(1, len(steps) + 1))
