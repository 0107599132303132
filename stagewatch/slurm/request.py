"""What a user asks of Slurm, and the nodes, GPUs and cores that follow from it. Pure."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Run

from .controller import SlurmNode

GPU_OPTIONS = ("--gpus", "-G")
CPU_OPTIONS = ("--cpus-per", "-c", "--exclusive")
NOT_ONE_JOB = ("--array", "-a", "--wrap", "--test-only")
UNDERSTOOD = {
    "partition": ["-p"],
    "account": ["-A"],
    "qos": ["-q"],
    "exclude": ["-x"],
    "gres": [],
    "export": [],
}


@dataclass(frozen=True)
class JobRequest:
    nodes: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    exclude: str = ""
    save_seconds: int = 300
    qos: str | None = None
    gres: str = ""
    export: str = "ALL"
    """Always given, since some sites set SBATCH_EXPORT=NONE."""
    extra: Sequence[str] = ()

    def with_sbatch(self, words: Sequence[str], environment: Mapping[str, str]) -> Self:
        """Add sbatch's own options, reading those that decide what else the job must ask for."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--nodes", "-N", type=int, default=self.nodes)
        for name, short in UNDERSTOOD.items():
            parser.add_argument(f"--{name}", *short, default=getattr(self, name))
        try:
            known, extra = parser.parse_known_args(words)
        except argparse.ArgumentError as error:
            raise StagewatchError(f"after `--`, {error}") from None
        if refused := [word for word in extra if word.startswith(NOT_ONE_JOB)]:
            raise StagewatchError(f"a run is one job of Stagewatch's own; leave out {refused[0]}")
        exported = set(known.export.upper().split(","))
        if "ALL" not in exported and not {"STAGEWATCH_URL", "STAGEWATCH_TOKEN"} <= exported:
            raise StagewatchError(
                f"--export={known.export} would keep the server's address and the token from the "
                "job; leave it out, or write --export=ALL,NAME=VALUE"
            )
        known.partition = known.partition or environment.get("SBATCH_PARTITION")
        return replace(self, **vars(known), extra=extra)

    @property
    def placement(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account, "qos": self.qos}
        return [f"--{option}={value}" for option, value in named.items() if value]

    def shape(self, run: Run, nodes: Sequence[SlurmNode]) -> tuple[int, int]:
        """The number of nodes, and the slots on each."""
        if script := run.spec.get("script"):
            if self.nodes not in (None, script["nodes"]):
                raise StagewatchError(
                    f"--nodes is {self.nodes}, but script.nodes is {script['nodes']}"
                )
            return script["nodes"], script["ranks_per_node"]
        parallel = run.spec["trainer"]["parallel"]
        groups = parallel["pipeline"] * parallel["data"]
        counts = [count for count in range(1, groups + 1) if groups % count == 0]
        gpus = max((node.gpus for node in nodes), default=0)
        fewest = next((count for count in counts if run.ranks <= count * gpus), 1)
        count = fewest if self.nodes is None else self.nodes
        if count not in counts:
            raise StagewatchError(
                f"--nodes is {count}, but tensor and sequence groups stay inside a node, so it "
                f"must divide pipeline x data, which is {groups}"
            )
        return count, run.ranks // count

    def resources(self, slots: int, nodes: Sequence[SlurmNode]) -> list[str]:
        """A GPU and a core for each rank, unless the user asks for something else."""
        gres = [item for item in self.gres.split(",") if item]
        chosen = self._has(GPU_OPTIONS) or any(item.startswith(("gpu", "none")) for item in gres)
        if any(node.gpus for node in nodes) and not chosen:
            gres.append(f"gpu:{slots}")
        options = [f"--gres={','.join(gres)}"] if gres else []
        if nodes and not self._has(CPU_OPTIONS):
            options.append(f"--cpus-per-task={min(slots, max(node.cpus for node in nodes))}")
        return options

    def _has(self, options: tuple[str, ...]) -> bool:
        return any(word.startswith(options) for word in self.extra)
