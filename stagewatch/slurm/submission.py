"""Submits the Slurm job that serves a run."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stagewatch.client import Client
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Run
from stagewatch.settings import Settings

from . import controller
from .controller import SlurmNode

GPU_OPTIONS = ("--gres", "--gpus", "-G")
CPU_OPTIONS = ("--cpus-per", "-c", "--exclusive")
STAGEWATCH = (sys.executable, "-P", "-m", "stagewatch")


@dataclass(frozen=True)
class JobRequest:
    nodes: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    exclude: str = ""
    save_seconds: int = 300
    extra: Sequence[str] = ()

    @property
    def placement(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account}
        return [f"--{option}={value}" for option, value in named.items() if value]


def submit_job(client: Client, run: Run, request: JobRequest) -> str:
    """Returns the job's id."""
    count, slots = shape(run, request.nodes)
    nodes = controller.nodes_of(request.partition)
    excluded = controller.host_names(request.exclude)
    usable = [node for node in nodes if node.name not in excluded]
    excluded |= controller.to_exclude(quarantined_hosts(client), usable, count)
    options = [
        "--output=stagewatch-%j.out",
        *_resources(slots, nodes, request.extra),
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
    options = ["--job-name=stagewatch-sweeper", "--time=2", "--output=/dev/null"]
    options += [f"--dependency=afterany:{job_id}", *request.placement]
    _sbatch(client, options, ["slurm-ended", run.id])


def quarantined_hosts(client: Client) -> set[str]:
    return {item["host"] for item in client.request("GET", "/v1/quarantines")["items"]}


def shape(run: Run, nodes: int | None) -> tuple[int, int]:
    """The number of nodes, and the slots on each."""
    if script := run.spec.get("script"):
        if nodes not in (None, script["nodes"]):
            raise StagewatchError(f"--nodes is {nodes}, but script.nodes is {script['nodes']}")
        return script["nodes"], script["ranks_per_node"]
    parallel = run.spec["trainer"]["parallel"]
    groups = parallel["pipeline"] * parallel["data"]
    nodes = nodes or 1
    if groups % nodes:
        raise StagewatchError(
            f"--nodes is {nodes}, but tensor and sequence groups stay inside a node, so it must "
            f"divide pipeline x data, which is {groups}"
        )
    return nodes, run.ranks // nodes


def _resources(slots: int, nodes: list[SlurmNode], extra: Sequence[str]) -> list[str]:
    """A GPU and a core for each rank, unless the user asks for something else."""
    options = []
    if any(node.has_gpus for node in nodes) and not _has(extra, GPU_OPTIONS):
        options.append(f"--gres=gpu:{slots}")
    if nodes and not _has(extra, CPU_OPTIONS):
        options.append(f"--cpus-per-task={min(slots, max(node.cpus for node in nodes))}")
    return options


def _has(words: Sequence[str], options: tuple[str, ...]) -> bool:
    return any(word.startswith(options) for word in words)


def _sbatch(client: Client, options: list[str], command: list[str]) -> str:
    script = f"#!/bin/sh\nexec {shlex.join([*STAGEWATCH, *command])}\n"
    sbatch = ["sbatch", "--parsable", *options]
    return controller.call(*sbatch, stdin=script, environment=_environment(client)).split(";")[0]


def _environment(client: Client) -> Mapping[str, str]:
    """The token travels in the job's environment: other users can read a command line."""
    token = Settings().find_token() or ""
    return {**os.environ, "STAGEWATCH_URL": client.url, "STAGEWATCH_TOKEN": token}
