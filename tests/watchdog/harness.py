"""Runs `stagewatch watch` as a user would, and writes small jobs for it."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.waiting import wait_for

HANGS = Path(__file__).parents[1] / "hangs"
WATCH = [sys.executable, "-m", "stagewatch", "watch"]


def torchrun(script, ranks=4):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", str(script)]


def forkrun(script, ranks=4):
    return [sys.executable, str(HANGS / "forkrun.py"), str(ranks), str(script)]


def write_script(folder, text, name="job.py"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def as_rank(rank, world_size=1):
    """The environment that makes a script without torch a rank."""
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}


def job_environment(**more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "STAGEWATCH_"))}
    own = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**inherited, **own, "COLUMNS": "200", **more}


class Watch:
    """A context manager. Standard input stays open, and the output goes to files."""

    def __init__(self, folder, command, *options, reports=None, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.report_dir = reports or folder / "reports"
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [*WATCH, "--report-dir", self.report_dir, *options, "--", *command],
                cwd=folder,
                env=job_environment(**(env or {})),
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        if error:
            error.add_note(f"stderr of watch:\n{self.stderr[-6000:]}")
        else:
            assert "the watchdog failed" not in self.stderr, self.stderr

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def wait(self):
        return self.process.wait(300)

    def reports(self):
        paths = sorted(self.report_dir.glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]

    def wait_until(self, condition, what):
        def look():
            running = self.process.poll() is None
            value = condition()
            assert value or running, f"watch exited with {self.process.returncode} before {what}"
            return value

        return wait_for(look, what)

    def wait_for_report(self, status):
        def newest():
            return next((r for r in reversed(self.reports()) if r["status"] == status), None)

        return self.wait_until(newest, f"a {status} report")


def culprits(report):
    return sorted(culprit["rank"] for culprit in report["culprits"])
