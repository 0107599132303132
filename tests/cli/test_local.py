"""`up` and `demo`, which start a server and a worker of their own."""

import os
import signal
import socket
import stat
import subprocess

import httpx
import psutil
import pytest

from stagewatch import Client
from tests.support.cluster import stagewatch
from tests.support.waiting import alive, wait_for


@pytest.fixture
def environment(tmp_path):
    inherited = {key: value for key, value in os.environ.items() if "STAGEWATCH_" not in key}
    return inherited | {"STAGEWATCH_HOME": str(tmp_path / "home"), "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_up_serves_local_commands_and_leaves_nothing_behind(environment, tmp_path, ending):
    command = stagewatch("up", "--port", 0, "--slots", 3)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as up:
        try:
            link = next(line for line in up.stdout if "logs you in" in line).split()[-1]
            children = [child.pid for child in psutil.Process(up.pid).children()]
            token = tmp_path / "home/token"
            assert stat.S_IMODE(token.stat().st_mode) == 0o600
            with Client((tmp_path / "home/url").read_text().strip(), token.read_text()) as client:
                assert [worker.slots for worker in client.workers()] == [3]
            assert subprocess.run(stagewatch("runs"), env=environment).returncode == 0
            assert httpx.get(link).status_code < 400
        finally:
            up.send_signal(ending)
            up.wait()
    assert len(children) == 2
    wait_for(lambda: not any(map(alive, children)), "the server and the worker to end")


def test_a_bad_setting_is_named(environment):
    environment |= {"STAGEWATCH_STOP_TIMEOUT": "15m"}
    done = subprocess.run(stagewatch("up"), env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: STAGEWATCH_STOP_TIMEOUT: ")


def test_up_says_when_its_port_is_taken(environment):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        command = stagewatch("up", "--port", port)
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert str(port) in done.stderr
    assert "Traceback" not in done.stderr
