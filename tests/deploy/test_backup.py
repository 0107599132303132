"""The procedures of docs/deployment.md, on a server that is running."""

import re
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.deploy.dockerfile import ROOT
from tests.e2e.runs import QUICK, losses, printed, rest, script_spec
from tests.support.cluster import Cluster
from tests.support.postgres import create_database
from tests.support.postgres import postgres as postgres


def submit(cluster, name):
    return cluster.client.submit({"name": name, "script": {"path": "/train.py"}})


def stop_server(cluster):
    cluster.server.kill()
    cluster.server.wait()


def run_documented(program, url, folder):
    manual = (ROOT / "docs" / "deployment.md").read_text()
    command = re.search(f"`({program} .*?URL.*?)`", manual)[1]
    subprocess.run(shlex.split(command.replace("URL", url)), cwd=folder, check=True)


@pytest.mark.slow
def test_a_backup_of_sqlite_is_restored(tmp_path):
    """The shell's `.backup` is this same API."""
    with Cluster(tmp_path) as cluster:
        database, backup = cluster.home / "stagewatch.db", tmp_path / "backup.db"
        submit(cluster, "before")
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(backup)) as copy:
            live.backup(copy)
        submit(cluster, "after")
        stop_server(cluster)
        for path in cluster.home.glob("stagewatch.db*"):
            path.unlink()
        shutil.copyfile(backup, database)
        cluster.start_server()
        assert [run.name for run in cluster.client.runs()] == ["before"]


@pytest.mark.postgres
def test_a_backup_of_postgresql_is_restored(postgres, tmp_path):
    old, new = create_database(postgres), create_database(postgres)
    with Cluster(tmp_path, database_url=old, **QUICK) as cluster:
        client, worker = cluster.client, cluster.start_worker()
        spec = script_spec(tmp_path, "stagewatch.log(step=1, loss=2.5); print('kept')")
        before = rest(client, client.submit(spec | {"name": "before"}))
        worker.terminate()
        worker.wait()
        run_documented("pg_dump", old, tmp_path)
        submit(cluster, "lost")
        stop_server(cluster)
        run_documented("pg_restore", new, tmp_path)
        cluster.environment["STAGEWATCH_DATABASE_URL"] = new
        cluster.start_server()
        submit(cluster, "later")  # Its rows need the sequences to have come along.
        assert [run.name for run in client.runs()] == ["later", "before"]
        assert losses(client, before) == {1: 2.5}
        assert printed(client, before) == ["kept"]
