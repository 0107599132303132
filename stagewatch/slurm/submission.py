"""Submits the Slurm job that serves a run."""

import shlex
import sys

from stagewatch.client import Client
from stagewatch.protocol.views import Run
from stagewatch.settings import Settings

from . import controller
from .request import JobRequest

STAGEWATCH = (sys.executable, "-P", "-m", "stagewatch")


def submit_job(client: Client, run: Run, request: JobRequest) -> str:
    """Returns the job's id."""
    nodes = controller.nodes_of(request.partition)
    count, slots = request.shape(run, nodes)
    excluded = controller.host_names(request.exclude)
    usable = [node for node in nodes if node.name not in excluded]
    excluded |= controller.to_exclude(quarantined_hosts(client), usable, count)
    options = [
        "--output=stagewatch-%j.out",
        f"--export={request.export}",
        *request.resources(slots, nodes),
        *request.placement,
        *([f"--time={request.time}"] if request.time else []),
        *([f"--exclude={','.join(sorted(excluded))}"] if excluded else []),
        *request.extra,
        # These come last, and so win, because the job depends on them.
        f"--job-name={controller.job_name(run.id)}",
        f"--nodes={count}",
        "--ntasks-per-node=1",
        "--requeue",
        "--open-mode=append",
    ]
    command = ["slurm-job", run.id, "--slots", str(slots), "--exclude", request.exclude]
    return _sbatch(client, options, [*command, "--save-seconds", str(request.save_seconds)])


def submit_sweeper(client: Client, run: Run, request: JobRequest, job_id: str) -> None:
    """A job that is cancelled while pending runs nothing, so a tiny second one tells the server."""
    options = ["--job-name=stagewatch-sweeper", "--time=2", "--output=/dev/null", "--export=ALL"]
    options += [f"--dependency=afterany:{job_id}", *request.placement]
    _sbatch(client, options, ["slurm-ended", run.id])


def quarantined_hosts(client: Client) -> set[str]:
    return {item["host"] for item in client.request("GET", "/v1/quarantines")["items"]}


def _sbatch(client: Client, options: list[str], command: list[str]) -> str:
    script = f"#!/bin/sh\nexec {shlex.join([*STAGEWATCH, *command])}\n"
    # The token travels in the job's environment: other users can read a command line.
    variables = {"STAGEWATCH_URL": client.url, "STAGEWATCH_TOKEN": Settings().find_token() or ""}
    answer = controller.call("sbatch", "--parsable", *options, stdin=script, variables=variables)
    return answer.split(";")[0]
