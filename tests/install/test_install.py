"""Installed copies, used by a user who is not root in a folder with a worker.py and a service.py.

The wheel is built and installed by the commands of deploy/Dockerfile.
"""

import json
import os
import re
import signal
import tempfile
from contextlib import contextmanager
from pydoc_data.topics import topics

import httpx
import psutil
import pytest
import transformers

from stagewatch import Client
from tests.deploy.dockerfile import start_command
from tests.e2e.runs import losses, rank_pids, rest, until
from tests.engine.data.corpora import PROSE, write_tokenizer
from tests.install.machine import Machine
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.download
TOKEN = "an-admin-token-for-the-tests"
SPEC = """
trainer:
  model: {layers: 4, hidden: 64, heads: 4, seq_len: 64}
  data: {path: corpus.txt}
  parallel: {pipeline: 4}
  stop: {steps: 30}
"""
HANGING_JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(20):
    dist.all_reduce(torch.ones(4))
dist.recv(torch.ones(4), 1 - dist.get_rank())
"""


@pytest.fixture(scope="module")
def machine():
    # Not under pytest's own temporary folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="stagewatch-install-") as folder:
        machine = Machine(folder)
        machine.build("wheel")
        yield machine


@pytest.fixture(scope="module")
def base(machine):
    """The variables of an install with no extras: the server's image, less its driver."""
    variables = machine.build("server")
    machine.run("python", "-c", "import psycopg", env=variables)
    machine.run("pip", "uninstall", "--yes", "psycopg", "psycopg-binary", env=variables)
    assert "No module named" in machine.run("python", "-c", "import torch", status=1, env=variables)
    return variables


@pytest.fixture(scope="module")
def train(machine):
    """The variables of the worker's image: the wheel with its `train` extra."""
    variables = machine.build("worker")
    # Compiles what is used once, which four ranks would otherwise each do.
    machine.run("python", "-c", "import stagewatch.worker.engine.loop", env=variables)
    return variables


@pytest.fixture(scope="module")
def fresh(machine):
    """The variables of the README's install: no constraints, so the newest of everything."""
    machine.run("python3", "-m", "venv", folder := machine.folder / "fresh")
    variables = {"PATH": f"{folder}/bin:{machine.environment['PATH']}"}
    machine.run("pip", "install", "--no-cache-dir", ".[train]", cwd=machine.source, env=variables)
    machine.run("python", "-c", "import stagewatch.worker.engine.loop", env=variables)
    return variables


@pytest.fixture(scope="module")
def fresh_client(machine, fresh):
    """Of a server and a worker with four slots, both from the fresh install."""
    variables = fresh | {"STAGEWATCH_HOME": str(machine.folder / "fresh-home")}
    with serving(machine, ["stagewatch", "server"], variables) as client:
        variables |= reaching(client)
        command = ["stagewatch", "worker", "--slots", "4", "--address", "127.0.0.1"]
        with machine.running(*command, env=variables):
            yield client


def reaching(client):
    return {"STAGEWATCH_URL": client.url, "STAGEWATCH_TOKEN": TOKEN}


@contextmanager
def serving(machine, command, variables):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert server.poll() is None
        try:
            return httpx.get(f"{url}/healthz").is_success
        except httpx.TransportError:
            return False

    # The later option wins, so the image's server listens on loopback too.
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with machine.running(*command, env=variables | {"STAGEWATCH_TOKEN": TOKEN}) as server:
        wait_for(answers, "the server")
        assert psutil.Process(server.pid).uids().effective != 0
        with Client(url, TOKEN) as client:
            yield client


def test_the_wheels_demo_tells_its_story_and_leaves_nothing_behind(machine, train):
    scratch = machine.run("mktemp", "--directory", f"--tmpdir={machine.folder}").strip()
    output = machine.run("stagewatch", "demo", env=train | {"TMPDIR": scratch})
    frozen = re.search(r"Freezing rank (\d)", output)[1]
    assert "rank_frozen" in output
    assert f"Stagewatch named rank {frozen} and resumed" in output
    first, last = map(float, re.search(r"The loss fell from (\S+) to (\S+)", output).groups())
    assert last < first - 2
    for process in psutil.process_iter(["cmdline", "environ"]):
        assert f"{machine.folder}/worker/" not in " ".join(process.info["cmdline"] or [])
        assert (process.info["environ"] or {}).get("TMPDIR") != scratch
    assert not [name for name in os.listdir(scratch) if name.startswith("stagewatch")]


def test_a_fresh_install_tokenizes_trains_and_exports(machine, fresh, fresh_client):
    variables = fresh | reaching(fresh_client)
    machine.run("stagewatch", "doctor", env=variables)
    tokenizer = write_tokenizer(machine.work / "tokenizer", "</s>", ["<s>"], "<s> $A </s>")
    (machine.work / "corpus.txt").write_text(PROSE)
    (machine.work / "fresh.yaml").write_text(SPEC)
    changes = ("data.tokenizer=tokenizer", "parallel.pipeline=2", "stop.steps=2")
    options = ["--set=name=fresh", *(f"--set=trainer.{change}" for change in changes)]
    machine.run("stagewatch", "submit", "fresh.yaml", "--follow", *options, env=variables)
    machine.run("stagewatch", "export", "fresh", "exported", env=variables)

    listing = machine.run("stagewatch", "samples", "fresh", "1", "--json", env=variables)
    sample = json.loads(listing[listing.index('{"step"') :])["samples"][0]
    generate = transformers.pipeline("text-generation", str(machine.work / "exported"))
    ids = generate.tokenizer.encode(PROSE)
    assert ids == tokenizer.encode(PROSE).ids[:-1]
    assert sample["tokens"] == ids[sample["start"] : sample["start"] + 65]
    assert generate("Line 1")[0]["generated_text"].startswith("Line 1")


def test_a_fresh_install_continues_distilgpt2_past_a_frozen_rank(machine, fresh, fresh_client):
    client, variables = fresh_client, fresh | reaching(fresh_client)
    (text := machine.work / "manual.txt").write_text("\n".join(topics.values())[:100_000])
    trainer = {
        "model": {"pretrained": "distilbert/distilgpt2", "seq_len": 32},
        "data": {"path": str(text)},
        "parallel": {"pipeline": 2},
        "batch": {"global": 2},
        "optimizer": {"lr": 1e-5},
        "curriculum": {"start": 16, "steps": 4},
        "validation": {"every": 0},
        "checkpoint": {"every": 2, "keep": 1},
        "stop": {"steps": 7},
    }
    spec = {"trainer": trainer, "watchdog": {"kill_after": 5}}
    run = client.run(client.request("POST", "/v1/runs", spec)["id"])
    pids = rank_pids(client, run, 2)
    until(client, run, lambda: client.run(run).step >= 5, "two checkpoints' steps")
    os.kill(pids[1], signal.SIGSTOP)
    run = rest(client, run)

    (report,) = [report for report in client.reports(run) if report.status == "confirmed"]
    assert (report.cause, [party.rank for party in report.culprits]) == ("rank_frozen", [1])
    assert client.attempts(run)[1].first_step >= 2
    assert list(losses(client, run)) == list(range(1, 8))
    assert max(losses(client, run).values()) < 7, "random weights would give 10.8"
    assert client.metrics(run, "seq_len")["seq_len"].values[::6] == [16, 32]

    machine.run("stagewatch", "export", run.id, "continued", env=variables)
    generate = transformers.pipeline("text-generation", str(machine.work / "continued"))
    written = generate("The United States of", max_new_tokens=1, do_sample=False)
    assert written[0]["generated_text"] == "The United States of America"
    client.delete(run)


def test_the_base_install_serves_the_api_and_the_dashboard(machine, base):
    with serving(machine, ["stagewatch", "server"], base) as client:
        assert client.submit({"script": {"path": "/train.py"}}).state == "queued"
        with httpx.Client(base_url=client.url, follow_redirects=True) as browser:
            page = browser.get(client.login_link()).raise_for_status().text
            assets = re.findall(r'(?:src|href)="(/static/[^"]+)"', page)
            assert assets
            assert all(browser.get(asset).is_success for asset in assets)


def test_the_base_install_plans(machine, base):
    (machine.work / "run.yaml").write_text(SPEC)
    plan = json.loads(machine.run("stagewatch", "plan", "run.yaml", "--json", env=base))
    assert (plan["ranks"], plan["steps"]) == (4, 30)


def test_the_base_install_watches_and_diagnoses_another_environments_torch(machine, base, train):
    other = machine.folder / "other"
    machine.run("python3", "-m", "venv", "--without-pip", other)
    (packages,) = other.glob("lib/*/site-packages")
    for package in (machine.folder / "worker").glob("opt/stagewatch/lib/*/site-packages/*"):
        if not package.name.startswith("stagewatch"):
            os.symlink(package, packages / package.name)
    machine.run(other / "bin" / "python", "-c", "import stagewatch", status=1)
    (machine.work / "job.py").write_text(HANGING_JOB)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = [other / "bin" / "python", "-m", "torch.distributed.run", *launch, "job.py"]
    variables = base | {"GLOO_SOCKET_IFNAME": "lo"}
    machine.run(
        "stagewatch", "watch", "--report-dir", "reports", "--", *job, status=124, env=variables
    )

    (path,) = (machine.work / "reports").glob("*.json")
    report = json.loads(path.read_text())
    assert (report["cause"], report["confidence"]) == ("wait_cycle", "proven")
    assert "job.py" in path.with_suffix(".html").read_text()
    bundle = path.parent / "evidence" / path.name
    again = json.loads(machine.run("stagewatch", "diagnose", bundle, "--json", env=base))
    assert again["cause"] == "wait_cycle"


def test_the_images_start_commands_run_a_job(machine, base, train):
    (machine.work / "short.py").write_text("import stagewatch; stagewatch.log(step=1, loss=2.5)")
    with serving(machine, start_command("server"), base) as client:
        token = client.request("POST", "/v1/tokens", {"name": "gpus", "role": "worker"})["token"]
        variables = train | {"STAGEWATCH_URL": client.url, "STAGEWATCH_TOKEN": token}
        with machine.running(*start_command("worker"), env=variables) as worker:
            run = client.wait(client.submit({"script": {"path": str(machine.work / "short.py")}}))
            assert run.state == "succeeded", run.reason
            assert client.metrics(run, "loss")["loss"].values == [2.5]
            worker.terminate()
            assert worker.wait() == 0


def test_a_git_url_installs_the_files_that_ran_the_demo(machine, train):
    """It replaces the wheel's copy, to spare installing torch again."""

    def installed():
        (record,) = (machine.folder / "worker").glob("opt/*/lib/*/*/stagewatch-*.dist-info/RECORD")
        return {line for line in record.read_text().splitlines() if line.startswith("stagewatch/")}

    from_the_wheel = installed()
    assert len(from_the_wheel) > 500
    machine.run("pip", "uninstall", "--yes", "stagewatch", env=train)
    requirement = f"stagewatch[train] @ git+file://localhost{machine.source}"
    constraints = machine.source / "constraints.txt"
    machine.run("pip", "install", "--constraint", constraints, requirement, env=train)
    assert "stagewatch @ git+file://" in machine.run("pip", "freeze", env=train)
    assert installed() == from_the_wheel
    assert "demo" in machine.run("stagewatch", "--help", env=train)
