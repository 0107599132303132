"""A server and a worker as child processes, for `up` and `demo`."""

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO

from stagewatch.client import Client
from stagewatch.errors import StagewatchError
from stagewatch.settings import Settings

PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class LocalCluster:
    client: Client
    processes: dict[str, subprocess.Popen[bytes]]

    def check(self) -> None:
        for name, process in self.processes.items():
            _check(name, process)


@contextmanager
def local_cluster(
    environment: Mapping[str, str], *, port: int, slots: int | None, log: IO[bytes] | None = None
) -> Iterator[LocalCluster]:
    """Start both, and on leaving stop the worker first, so that it can deliver its last save."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = Settings(
        home=environment["STAGEWATCH_HOME"], token=environment.get("STAGEWATCH_TOKEN") or None
    )
    with ExitStack() as stack:
        earlier = _address_written(settings)
        server = stack.enter_context(_child(["server", "--port", str(port)], environment, log))
        while _address_written(settings) == earlier:
            _check("server", server)
            time.sleep(0.05)
        url = settings.url_file.read_text().strip()
        client = stack.enter_context(Client(url, settings.find_token()))
        started = datetime.now(UTC)
        arguments = ["worker", "--address", "127.0.0.1"]
        arguments += [] if slots is None else ["--slots", str(slots)]
        worker = stack.enter_context(_child(arguments, {**environment, "STAGEWATCH_URL": url}, log))
        cluster = LocalCluster(client, {"server": server, "worker": worker})
        while not _has_a_worker_since(client, started):
            cluster.check()
            time.sleep(0.1)
        yield cluster


def _has_a_worker_since(client: Client, moment: datetime) -> bool:
    return any(worker.last_heartbeat >= moment for worker in client.workers())


def _address_written(settings: Settings) -> int | None:
    return settings.url_file.stat().st_mtime_ns if settings.url_file.exists() else None


def _check(name: str, process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        raise StagewatchError(f"the {name} exited with status {process.returncode}")


@contextmanager
def _child(
    arguments: list[str], environment: Mapping[str, str], log: IO[bytes] | None
) -> Iterator[subprocess.Popen[bytes]]:
    # -P keeps the working folder's files off the import path. In a session of its own, the child
    # is spared the terminal's Ctrl-C, and the parent decides the order of stopping.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "stagewatch", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):  # A second Ctrl-C cuts it short too.
                process.wait(Settings().worker_grace)
        finally:
            process.kill()
            process.wait()


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
