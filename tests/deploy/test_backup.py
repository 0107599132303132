"""The SQLite procedure of docs/deployment.md. The shell's `.backup` is this same API."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.cluster import Cluster


@pytest.mark.slow
def test_a_backup_of_a_live_server_is_restored(tmp_path):
    with Cluster(tmp_path) as cluster:
        database, backup = cluster.home / "stagewatch.db", tmp_path / "backup.db"
        cluster.client.submit({"name": "before", "script": {"path": "/train.py"}})
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(backup)) as copy:
            live.backup(copy)
        cluster.client.submit({"name": "after", "script": {"path": "/train.py"}})
        cluster.server.kill()
        cluster.server.wait()
        for path in cluster.home.glob("stagewatch.db*"):
            path.unlink()
        shutil.copyfile(backup, database)
        cluster.start_server()
        assert [run.name for run in cluster.client.runs()] == ["before"]
