"""What the probe costs for each call, and from that for a pipeline job and a ZeRO-3 job.

python -m benchmarks.probe [--rounds N]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from stagewatch.worker.probe.operators import SHARDING_METHODS
from stagewatch.worker.watchdog.history import TRANSFERS
from stagewatch.worker.watchdog.install import IN_MEMORY
from stagewatch.worker.watchdog.node import NodeWatch
from tests.watchdog.harness import forkrun, job_environment

JOBS = Path(__file__).with_name("probe_jobs.py")
STEP_SECONDS = 0.3
TRIAL_ROWS = 96
PROFILE_SECONDS = 4
SETTING_UP_CALLS = 40
KINDS = ("sharding", "collective", "transfer")
KIND_OF = dict.fromkeys(TRANSFERS, "transfer") | dict.fromkeys(
    SHARDING_METHODS.values(), "sharding"
)


def run(job: str, rows: int, probed: bool, profiled: bool = False) -> dict[str, float]:
    """The job's own figures, with rank 0's calls and the watchdog's share of a core."""
    with (
        tempfile.TemporaryDirectory(dir=IN_MEMORY) as name,
        tempfile.TemporaryFile("w+") as output,
    ):
        node, environment = NodeWatch(Path(name), host="here"), job_environment()
        process = subprocess.Popen(
            [*forkrun(JOBS, 2), job, str(rows)],
            env=node.environment(environment) if probed else environment,
            stdout=output,
            stderr=output,
        )
        started, used, figures = time.monotonic(), time.process_time(), {}
        while process.poll() is None:
            node.pulse()
            rank = node.rank_table.ranks.get(0)
            if profiled and not figures and rank and rank.header.calls > SETTING_UP_CALLS:
                figures["profile"] = profile_share(node)
            node.warnings()
            time.sleep(0.5)
        figures["watchdog"] = (time.process_time() - used) / (time.monotonic() - started)
        if rank := node.rank_table.ranks.get(0):
            counts = Counter(KIND_OF.get(rank.name(r.op), "collective") for r in rank.records())
            figures |= {kind: counts[kind] for kind in KINDS}
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(text)
    return figures | json.loads(text.partition("figures ")[2].partition("\n")[0])


def profile_share(node: NodeWatch) -> float:
    """Of a core, for each rank, while a profile is taken: the watchdog's work and py-spy's."""
    used = sum(os.times()[:4])
    profile = node.profile(PROFILE_SECONDS).result()
    assert all(rank.stacks for rank in profile.ranks), profile.notes
    return (sum(os.times()[:4]) - used) / PROFILE_SECONDS / len(profile.ranks)


def alternate(job: str, rows: int, rounds: int, *others: str) -> list[dict[str, float]]:
    """The medians without the probe and with it, and then those of other jobs without it."""
    sides = [(job, False), (job, True), *((other, False) for other in others)]
    turns = [[run(name, rows, probed) for name, probed in sides] for _ in range(rounds)]
    return [
        {key: median(figures[key] for figures in side) for key in side[0]}
        for side in zip(*turns, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="pairs of runs for each job")
    rounds = parser.parse_args().rounds

    bare, probed, hooked = alternate("calls", 0, rounds, "empty_hook")
    print("| Call | Caches | Without (µs) | With (µs) | The probe (µs) |\n|---|---|--:|--:|--:|")
    for kind in KINDS:
        for caches in ("warm", "cold"):
            before, after = bare[f"{kind} {caches}"] * 1e6, probed[f"{kind} {caches}"] * 1e6
            print(f"| {kind} | {caches} | {before:.0f} | {after:.0f} | {after - before:.0f} |")
    for caches in ("warm", "cold"):
        least = hooked[f"collective {caches}"] - bare[f"collective {caches}"]
        print(f"A hook that records nothing adds {least * 1e6:.0f} µs to a collective, {caches}.")
    cost = {kind: probed[f"{kind} cold"] - bare[f"{kind} cold"] for kind in KINDS}

    columns = [f"{kind} calls a step" for kind in KINDS] + ["Step without (s)", "Step with (s)"]
    columns += ["Overhead from the cost per call", "Watchdog", "A profile, for each rank"]
    print(f"\n| Job | {' | '.join(columns)} |\n|---" + "|--:" * len(columns) + "|")
    rows = round(TRIAL_ROWS * STEP_SECONDS / run("pipeline", TRIAL_ROWS, probed=False)["step"])
    for job in ("pipeline", "zero_three"):
        bare, probed = alternate(job, rows, rounds)
        calls = {kind: probed[kind] / probed["steps"] for kind in KINDS}
        overhead = sum(calls[kind] * cost[kind] for kind in KINDS) / bare["step"]
        cells = [job, *(f"{calls[kind]:.0f}" for kind in KINDS)]
        cells += [f"{bare['step']:.3f}", f"{probed['step']:.3f}", f"{overhead:.2%}"]
        cells += [f"{probed['watchdog']:.1%}", f"{run(job, rows, True, True)['profile']:.1%}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
