"""A real server and real workers, as child processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

from stagewatch import Client
from tests.support.forks import ForkedCommand
from tests.support.waiting import free_port, wait_for

TOKEN = "an-admin-token-for-the-tests"


class Cluster:
    """Use it as a context manager. `settings` become STAGEWATCH_* variables of every process."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = TOKEN
        self.environment = {
            **{key: value for key, value in os.environ.items() if "STAGEWATCH_" not in key},
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",  # Several workers share these cores.
            **variables(home=self.home, url=self.url, token=TOKEN, **settings),
        }
        self.client = Client(self.url, TOKEN)
        self.server = None
        self.workers = {}
        self._processes = []

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.start_server()
        return self

    def __exit__(self, kind, *_):
        # Workers first. Their ranks die with them.
        for process in sorted(self._processes, key=lambda process: process is self.server):
            process.kill()
            process.wait()
        self.client.close()
        if kind is not None:
            print(self.output())

    def start_server(self):
        """Start the server, or start it again on the same port and database."""
        command = ["server", "--port", str(self.port)]
        if "PYTEST_CURRENT_TEST" in os.environ:  # A benchmark measures a process of its own.
            log = self.folder / "server.log"
            self.server = ForkedCommand(command, self.environment, self.folder, log)
            self._processes.append(self.server)
        else:
            self.server = self._start("server", command, {})
        wait_for(self._answers, "the server")
        return self.server

    def start_worker(self, name="w1", slots=4, arguments=(), **settings):
        """Start a worker and return its Popen. Pass `url=` or `home=` to give it its own."""
        command = ["worker", "--name", name, "--slots", slots, "--address", "127.0.0.1", *arguments]
        self.workers[name] = self._start(name, command, variables(**settings))
        return self.workers[name]

    def cli(self, *arguments, **options):
        """Run a command to its end, and return the CompletedProcess with its text."""
        return subprocess.run(
            stagewatch(*arguments), env=self.environment, capture_output=True, text=True, **options
        )

    def output(self):
        """The end of what each process has printed."""
        logs = sorted(self.folder.glob("*.log"))
        return "\n".join(f"--- {log.name}\n{log.read_text()[-4000:]}" for log in logs)

    def _start(self, name, arguments, environment):
        with open(self.folder / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                stagewatch(*arguments),
                env={**self.environment, **environment},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def _answers(self):
        assert self.server.poll() is None, self.output()
        try:
            return httpx.get(f"{self.url}/healthz", verify=False).is_success
        except httpx.TransportError:
            return False


def stagewatch(*arguments):
    return [sys.executable, "-P", "-m", "stagewatch", *map(str, arguments)]


def variables(**settings):
    return {f"STAGEWATCH_{name.upper()}": str(value) for name, value in settings.items()}
