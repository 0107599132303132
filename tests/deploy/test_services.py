"""Compose and the systemd units, checked by their own tools."""

import json
import re
import subprocess
import sys

import pytest

from stagewatch.settings import Settings
from tests.deploy.commands import assert_known_variables, parse
from tests.deploy.dockerfile import DEPLOY, ROOT, instructions, start_command


@pytest.mark.parametrize("target", ["server", "worker"])
def test_an_image_starts_a_real_command_and_not_as_root(target):
    program, *words = start_command(target)
    assert (program, words[0]) == ("stagewatch", target)
    parse(words)
    assert dict(instructions(target))["USER"] == "10001:10001"


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("compose/compose.yaml", r"stop_grace_period: (\d+)m\n"),
        ("systemd/stagewatch-worker.service", r"TimeoutStopSec=(\d+)min\n"),
    ],
)
def test_a_worker_has_time_to_save(file, pattern):
    minutes = int(re.search(pattern, (DEPLOY / file).read_text())[1])
    assert minutes * 60 >= Settings().worker_grace


def compose_config(tmp_path, variables):
    (tmp_path / "env").write_text(variables)
    options = ["--file", DEPLOY / "compose" / "compose.yaml", "--env-file", tmp_path / "env"]
    command = ["docker-compose", *options, "--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.kubernetes
def test_compose_accepts_its_file(tmp_path):
    result = compose_config(tmp_path, "POSTGRES_PASSWORD=p\nADMIN_TOKEN=t\n")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    for name in ("server", "worker"):
        build = {"context": str(ROOT), "dockerfile": "deploy/Dockerfile", "target": name}
        assert services[name]["build"] == build
        assert_known_variables(services[name]["environment"])
    (port,) = services["server"]["ports"]
    assert port["target"] == parse(start_command("server")[1:])["port"]


@pytest.mark.kubernetes
def test_compose_has_no_default_secrets(tmp_path):
    assert "ADMIN_TOKEN" in compose_config(tmp_path, "POSTGRES_PASSWORD=p\n").stderr
    assert "POSTGRES_PASSWORD" in compose_config(tmp_path, "ADMIN_TOKEN=t\n").stderr


@pytest.mark.kubernetes
@pytest.mark.parametrize("name", ["stagewatch-server.service", "stagewatch-worker.service"])
def test_systemd_accepts_a_unit(tmp_path, name):
    text = (DEPLOY / "systemd" / name).read_text()
    program, *words = re.search("^ExecStart=(.*)", text, re.MULTILINE)[1].split()
    parse(words)
    assert_known_variables(re.findall(r"STAGEWATCH_\w+", text))
    # systemd insists that the program exists.
    (tmp_path / name).write_text(text.replace(program, sys.executable))
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert name not in result.stderr
