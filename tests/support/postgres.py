"""A private PostgreSQL, from Debian's binaries, on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.waiting import free_port, wait_for

BOTH_DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]


@contextmanager
def postgres_server():
    """Yields the URL of a new server's `postgres` database."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    assert found, "PostgreSQL is not installed: apt-get install postgresql"
    binaries = found[-1]
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    password, port = secrets.token_hex(8), free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        create = [
            "-D",
            "data",
            "-U",
            "test",
            "--pwfile=password",
            "-A",
            "password",
            "-N",
            "-E",
            "UTF8",
        ]
        subprocess.run([binaries / "initdb", *create], check=True, **options)
        serve = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        server = subprocess.Popen(
            [binaries / "postgres", *serve], stderr=subprocess.DEVNULL, **options
        )
        ready = [binaries / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        try:
            wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL", timeout=60)
            yield f"postgresql://test:{password}@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


def create_database(server_url):
    """The URL of a new, empty database."""
    import psycopg  # Only the tests that are marked `postgres` need it installed.

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server_url.rpartition('/')[0]}/{name}"


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as url:
        yield url


def empty_database(request, folder):
    """The URL of an empty database, for a fixture whose `params` are `BOTH_DATABASES`."""
    if request.param == "sqlite":
        return f"sqlite:///{folder / 'test.db'}"
    return create_database(request.getfixturevalue("postgres"))


@pytest.fixture(params=BOTH_DATABASES)
def database_url(request, tmp_path):
    return empty_database(request, tmp_path)
