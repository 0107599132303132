"""A stand-in for another machine: a folder outside the checkout, and a user who is not root."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.deploy.dockerfile import ROOT, instructions

NOBODY = 65534
AS_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
TRAP = "raise SystemExit(f'the user\\'s own {__file__} was imported')\n"
IMAGE_PATHS = re.compile(r"(?<![\w/.])(/src|/wheels|/opt/stagewatch|/var/lib/stagewatch)\b")
NEEDS_ROOT = ("apt-get", "useradd")


class Machine:
    def __init__(self, folder):
        self.folder = Path(folder)
        if AS_USER:
            os.chown(self.folder, NOBODY, NOBODY)
        self.work, self.source = self.folder / "work", self.folder / "source"
        own = re.compile("STAGEWATCH_|PYTHON|XDG_|VIRTUAL_ENV")
        self.environment = {key: value for key, value in os.environ.items() if not own.match(key)}
        self.environment |= {
            "HOME": str(self.folder),
            "PATH": f"{self.folder}/bin:/usr/bin:/bin",
            "CUDA_VISIBLE_DEVICES": "",
            # Compiling all of torch takes longer than installing it.
            "PIP_COMPILE": "0",
        }
        self.run("mkdir", "bin", self.work, cwd=self.folder)
        (self.folder / "bin" / "python3").symlink_to(_python())
        for name in ("worker.py", "service.py"):
            (self.work / name).write_text(TRAP)
        self._commit_the_working_tree()

    def run(self, *command, status=0, cwd=None, env=None):
        """Run a command to its end, and return all that it printed."""
        result = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **self._options(cwd, env),
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    @contextmanager
    def running(self, *command, env=None):
        with subprocess.Popen(command, **self._options(None, env)) as process:
            try:
                yield process
            finally:
                process.kill()

    def build(self, target):
        """Run a stage of the Dockerfile with its paths under a folder. Returns its variables."""
        root, variables = self.folder / target, {"PATH": self.environment["PATH"]}
        for keyword, argument in instructions(target):
            moved = IMAGE_PATHS.sub(rf"{root}\1", argument)
            if keyword == "RUN" and not argument.startswith(NEEDS_ROOT):
                self.run("sh", "-c", moved, env=variables)
            elif keyword == "ENV":
                expanded = moved.replace("$PATH", variables["PATH"])
                variables |= dict(pair.split("=", 1) for pair in expanded.split())
            elif keyword == "COPY":
                self._copy(argument.split()[:-1], moved.split()[-1])
        return variables

    def _copy(self, sources, destination):
        origin = self.source
        if sources[0].startswith("--from="):
            origin = self.folder / sources.pop(0).removeprefix("--from=")
        self.run("mkdir", "-p", os.path.dirname(destination))
        self.run("cp", "-r", *(f"{origin}/{source}" for source in sources), destination)

    def _commit_the_working_tree(self):
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                copy = self.folder / "tree" / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / name, copy)
        self.run("cp", "-r", self.folder / "tree", self.source)
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
            self.run("git", *words, cwd=self.source)

    def _options(self, cwd, env):
        environment = self.environment | (env or {})
        return {"cwd": cwd or self.work, "env": environment, "stdin": subprocess.DEVNULL, **AS_USER}


def _python():
    """The tests' own Python, unless it lies where only root can go."""
    own = Path(sys.executable).resolve()
    reachable = all(folder.stat().st_mode & 0o001 for folder in own.parents)
    return own if reachable or not AS_USER else Path("/usr/bin/python3")
