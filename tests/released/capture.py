"""Keeps what this version stores and offers, for later versions to be tested against.

    python -m tests.released.capture

Run it once for each release. The folders of earlier releases are never changed.
"""

import gzip
import json
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from stagewatch.protocol.job import Notice, Outcome, Saved, Started
from stagewatch.protocol.worker import Ended, LogLines, Points, SeriesPoints
from stagewatch.version import VERSION
from stagewatch.worker.delivery.spool import Spool
from tests.engine.data.corpora import write_tokenizer
from tests.engine.harness import small_spec, train
from tests.released.surface import surface
from tests.service.dashboard.pretend import PATIENT_SERVER, PretendRun, trainer_spec
from tests.slowness.simulation import simulate
from tests.support.cluster import Cluster, stagewatch
from tests.support.waiting import free_port, wait_for

ROOT = Path(__file__).parents[2]
SAVED_STEP = 2
RUN_ROUTES = ("", "/attempts", "/events", "/checkpoints", "/logs", "/reports", "/metrics")


def tiny_spec(corpus, **overrides):
    """With the tokenizer beside the corpus, if there is one."""
    model = {"layers": 2, "hidden": 8, "heads": 2, "seq_len": 16}
    if (tokenizer := corpus.with_name("tokenizer")).exists():
        overrides["data"] = {"tokenizer": str(tokenizer)}
    return small_spec(corpus, model=model, checkpoint={"every": SAVED_STEP}, **overrides)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def take_profile(client, run):
    """Returns the id of its report."""
    report_id = client.request("POST", f"/v1/runs/{run.id}/profile")["report_id"]
    order = wait_for(lambda: run.pulse()[0]["profile"], "the order")
    [node] = simulate(late={2: 0.1}, where="data", noise=0).nodes
    run.deliver(type="profiled", order=order["id"], profile=node.model_dump(mode="json"))
    wait_for(lambda: not run.pulse()[0]["profile"], "the profile")
    return report_id


def capture_service(scratch, out):
    with Cluster(scratch, **PATIENT_SERVER) as cluster:
        client = cluster.client
        client.request("POST", "/v1/configs", {"name": "tiny", "spec": trainer_spec("tiny")})
        curriculum = {"start": 8, "end": 64, "steps": 20}
        client.request("POST", "/v1/curricula", {"name": "short", "spec": curriculum})
        run = PretendRun(client, trainer_spec("kept", steps=5000))
        # More than a chunk, with a value that is not a number.
        run.train(range(1, 5001), {"loss": lambda step: float("nan") if step == 7 else step % 8})
        run.log(2, "step 5000", "naïve ✓")
        run.save(5000)
        client.request("PATCH", f"/v1/runs/{run.id}", {"tags": ["study"], "notes": "kept"})
        token = {"name": "lab", "team": "pretraining", "max_priority": 5, "max_slots": 8}
        client.request("POST", "/v1/tokens", token)
        profile = take_profile(client, run)
        report = run.freeze(1)
        client.cancel(run.id)
        run.end()
        client.wait(run.id)
        routes = [f"/v1/runs/{run.id}{route}" for route in RUN_ROUTES]
        routes[-1] += "?max_points=40"
        routes += [f"/v1/reports/{report.id}/bundle", "/v1/configs", "/v1/curricula", "/v1/tokens"]
        routes += [f"/v1/runs/{run.id}/{route}" for route in ("settings", "profile")]
        routes += [f"/v1/reports/{profile}/bundle", f"/v1/reports/{profile}/trace", "/v1/usage"]
        write_json(out / "answers.json", {route: client.request("GET", route) for route in routes})
        write_json(out / "openapi.json", client.request("GET", "/openapi.json"))
    with closing(sqlite3.connect(cluster.home / "stagewatch.db")) as database:
        database.execute("VACUUM INTO ?", [str(scratch / "whole.db")])
    (out / "stagewatch.db.gz").write_bytes(gzip.compress((scratch / "whole.db").read_bytes()))


def capture_checkpoint(scratch, out):
    words = ["rank", "stage", "waits", "for", "the", "next", "step", "of", "a", "run"]
    corpus = scratch / "corpus.txt"
    corpus.write_text(" ".join(random.Random(1).choices(words, k=2000)) + "\n")
    write_tokenizer(scratch / "tokenizer", text=corpus.read_text())
    shutil.copytree(scratch / "tokenizer", out / "tokenizer")
    run = train(scratch / "job", tiny_spec(corpus, parallel={"pipeline": 2}))
    shutil.copy(corpus, out)
    shutil.copytree(run.checkpoints[SAVED_STEP], out / "checkpoint")
    write_json(out / "losses.json", run.series("loss"))


def capture_bundle(scratch, out):
    job = next((ROOT / "tests/hangs").rglob("metadata_not_received.py"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run(stagewatch("watch", "--report-dir", scratch / "reports", "--", *torchrun, job))
    (bundle,) = (scratch / "reports").glob("evidence/*.json")
    text = bundle.read_text()
    places = {sys.prefix: "/opt/venv", sys.base_prefix: "/usr", str(ROOT): "/app"}
    for here, anywhere in {**places, f'"{socket.gethostname()}"': '"node-1"'}.items():
        text = text.replace(here, anywhere)
    (out / "bundle.json").write_text(text)


def capture_spool(out):
    records = [
        Started(step=0, total_steps=1),
        Points(series={"loss": SeriesPoints(steps=[1], times=[0], values=[float("inf")])}),
        LogLines(rank=0, time=0, lines=["step 1"]),
        Saved(step=1, path="/checkpoints/step-1", samples=8, tokens=64, size=1),
        Notice(kind="no_validation", message="there is no validation split"),
        Outcome(result="completed"),
        Ended(exit_code=0),
    ]
    Spool(out / "spool").append(records)


def main():
    out = Path(__file__).with_name(VERSION)
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for capture in (capture_service, capture_checkpoint, capture_bundle):
            capture(Path(scratch), out)
    capture_spool(out)
    (out / "surface.txt").write_text("\n".join(surface()) + "\n")


if __name__ == "__main__":
    main()
