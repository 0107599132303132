"""Slurm's own commands, called as the user."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stagewatch.errors import StagewatchError

PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
"""Variables in a user's profile that would filter or reformat the answers."""
BUSY = re.compile("Socket timed out|Unable to contact slurm controller|Zero Bytes were")
BUSY_PAUSES = (1, 5, 15, 30, 60)


class SlurmError(StagewatchError):
    pass


@dataclass(frozen=True)
class SlurmNode:
    name: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class SlurmJob:
    running: bool
    restarts: int
    preempted: bool
    seconds_left: float
    partition: str


def call(*command: str, stdin: str = "", variables: Mapping[str, str] | None = None) -> str:
    if shutil.which(command[0]) is None:
        raise SlurmError(f"{command[0]} is not on the PATH; run this on a Slurm log-in node")
    own = {name: value for name, value in os.environ.items() if not name.startswith(PREFERENCES)}
    environment = {**own, **(variables or {})}
    done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise SlurmError(done.stderr.strip() or f"{command[0]} gave status {done.returncode}")
    return done.stdout.strip()


def insist(*command: str) -> str:
    """For a call that is safe to repeat. A busy controller times out, which must not end a run."""
    for pause in BUSY_PAUSES:
        try:
            return call(*command)
        except SlurmError as error:
            if not BUSY.search(str(error)):
                raise
        time.sleep(pause)
    return call(*command)


def job_name(run_id: str) -> str:
    """The name is the only link between a run and its job."""
    return f"stagewatch-{run_id}"


def live_jobs(run_id: str) -> list[str]:
    query = [f"--name={job_name(run_id)}", "--states=pending,configuring,running,suspended"]
    return insist("squeue", "--noheader", "--all", "--format=%i", *query).split()


def cancel_pending(run_id: str) -> None:
    """A running job ends by itself when its run does; a pending one cannot know."""
    if shutil.which("scancel"):
        call("scancel", f"--name={job_name(run_id)}", "--state=PENDING")


def read_job(job_id: str) -> SlurmJob:
    fields = "--Format=State:40,RestartCnt:40,PreemptTime:40,TimeLeft:40,Partition:400"
    line = insist("squeue", "--noheader", "--states=all", f"--jobs={job_id}", fields)
    state, restarts, preempted_at, left, partition = line.split()
    preempted = preempted_at not in ("N/A", "None")
    return SlurmJob(state == "RUNNING", int(restarts), preempted, seconds(left), partition)


def seconds(text: str) -> float:
    """Slurm's [[DAYS-]HOURS:]MINUTES:SECONDS. It writes INVALID for a limit that has passed."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return 0 if text == "INVALID" else float("inf")
    parts = (int(part or 0) for part in match.groups())
    return sum(part * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))


def nodes_of(partition: str | None) -> list[SlurmNode]:
    """The nodes of a partition, or of the default one."""
    query = [f"--partition={partition}"] if partition else []
    lines = insist("sinfo", "--noheader", "--Node", "--format=%N|%c|%G|%P", *query).splitlines()
    rows = [line.split("|") for line in lines]
    found = {
        SlurmNode(name, int(cpus), gpus_in(resources))
        for name, cpus, resources, its_partition in rows
        if partition or its_partition.endswith("*")
    }
    return sorted(found, key=lambda node: node.name)


def gpus_in(resources: str) -> int:
    """Counts a node's generic resources, such as `gpu:h100:8(S:0-1),shard:64`."""
    items = [item.split(":") for item in re.sub(r"\(.*?\)", "", resources).split(",")]
    return sum(int(item[-1]) if item[-1].isdecimal() else 1 for item in items if item[0] == "gpu")


def host_names(node_list: str) -> set[str]:
    """Expands a list such as `gpu[01-04]`."""
    return set(call("scontrol", "show", "hostnames", node_list).split()) if node_list else set()


def to_exclude(quarantined: Collection[str], nodes: list[SlurmNode], needed: int) -> set[str]:
    """The quarantined nodes, or none if the job would then have nowhere to go."""
    blamed = {node.name for node in nodes if node.name in quarantined}
    return blamed if len(nodes) - len(blamed) >= needed else set()
