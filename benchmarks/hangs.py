"""Who is blamed for each hanging job of tests/hangs: by Stagewatch, a stack vote and torchrun.

python -m benchmarks.hangs [--at-once N] [JOB...]
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from stagewatch.diagnosis.evidence import Bundle
from tests.watchdog.harness import (
    HANGS,
    Watch,
    culprits,
    forkrun,
    job_environment,
    torchrun,
    write_script,
)

EXPECTED = json.loads((HANGS / "expected.json").read_text(encoding="utf-8"))
TIMEOUT_SECONDS = 5
VERDICT_SECONDS = 90
# The jobs set no timeout, and gloo's own is half an hour.
WITH_A_TIMEOUT = f"""
    import datetime, runpy, sys
    import torch.distributed as dist

    def shortened(make):
        timeout = datetime.timedelta(seconds={TIMEOUT_SECONDS})
        return lambda *args, **kwargs: make(*args, **{{**kwargs, "timeout": timeout}})

    dist.init_process_group = shortened(dist.init_process_group)
    dist.distributed_c10d._new_process_group_helper = shortened(
        dist.distributed_c10d._new_process_group_helper
    )
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


class Watched(NamedTuple):
    cause: str
    status: str
    culprits: list[int]
    seconds: float
    voted: list[int]


def watch(folder: Path, name: str) -> Watched:
    """Times run from the job's last line of output, which it prints in the step that hangs."""
    launcher = torchrun if "rendezvous" in EXPECTED[name]["causes"] else forkrun
    with Watch(folder / name, launcher(HANGS / f"{name}.py")) as job:
        if EXPECTED[name]["proven"]:
            job.wait()
        else:
            job.wait_for_report("suspected")
        seconds = time.time() - (job.folder / "stdout").stat().st_mtime
        path = max(job.report_dir.glob("*.json"))
        report = json.loads(path.read_text())
        bundle = Bundle.model_validate_json((path.parent / "evidence" / path.name).read_bytes())
    return Watched(report["cause"], report["status"], culprits(report), seconds, stack_vote(bundle))


def stack_vote(bundle: Bundle) -> list[int]:
    """The ranks whose main thread has the rarest stack; nobody when all are equally common."""
    by_stack = defaultdict(list)
    for rank in bundle.captures[-1].nodes[0].ranks:
        threads = [thread for sample in rank.process.samples[-1:] for thread in sample]
        stack = tuple((f.file, f.line) for thread in threads if thread.main for f in thread.frames)
        by_stack[stack].append(rank.rank)
    sizes = [len(ranks) for ranks in by_stack.values()]
    rarest = [ranks for ranks in by_stack.values() if len(ranks) == min(sizes) < max(sizes)]
    return sorted(rank for ranks in rarest for rank in ranks)


def torchrun_verdict(folder: Path, name: str) -> int | None:
    """The rank that torchrun calls the root cause, with no Stagewatch in the job."""
    folder = folder / f"{name}-torchrun"
    command = [*torchrun(write_script(folder, WITH_A_TIMEOUT)), HANGS / f"{name}.py"]
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            ["timeout", str(VERDICT_SECONDS), *command],
            cwd=folder,
            env=job_environment(),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        )
        process.wait()
        process.communicate()
    verdict = re.search(r"Root Cause.*?rank +: (\d+)", (folder / "output").read_text(), re.DOTALL)
    return int(verdict[1]) if verdict else None


def print_table(names: list[str], watched: list[Watched], verdicts: list[int | None]) -> None:
    print("| Job | Cause | Status | Seconds | Stagewatch | Stack vote | torchrun |")
    print("|---|---|---|--:|---|---|---|")
    totals: dict[str, int] = defaultdict(int)

    def marked(column: str, shown: object, right: bool) -> str:
        totals[column] += right
        text = ", ".join(map(str, shown)) if isinstance(shown, list) else str(shown)
        return f"{'✓' if right else '✗'} {text if shown not in ([], None) else 'nobody'}"

    for name, seen, verdict in zip(names, watched, verdicts, strict=True):
        causes, guilty = EXPECTED[name]["causes"], EXPECTED[name]["culprits"]
        cells = [
            name,
            marked("cause", seen.cause, seen.cause in causes),
            seen.status,
            f"{seen.seconds:.1f}",
            marked("stagewatch", seen.culprits, seen.culprits in guilty),
            marked("vote", seen.voted, seen.voted in guilty),
            # It names one rank only, so any of the culprits counts.
            marked("torchrun", verdict, any(verdict in ranks for ranks in guilty)),
        ]
        print(f"| {' | '.join(cells)} |")
    right = {column: f"{count} of {len(names)}" for column, count in totals.items()}
    seconds = [seen.seconds for seen in watched]
    times = f"median {median(seconds):.1f}, at most {max(seconds):.1f}"
    blamed = " | ".join(right[column] for column in ("stagewatch", "vote", "torchrun"))
    print(f"| **Right** | {right['cause']} | | {times} | {blamed} |")


def main() -> None:
    hanging = [name for name, expected in EXPECTED.items() if not expected.get("healthy")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=hanging)
    parser.add_argument("--at-once", type=int, default=3, help="jobs that run side by side")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.at_once) as pool:
        watched = list(pool.map(partial(watch, Path(folder)), options.jobs))
        verdicts = list(pool.map(partial(torchrun_verdict, Path(folder)), options.jobs))
    print_table(options.jobs, watched, verdicts)


if __name__ == "__main__":
    main()
