"""Reads deploy/Dockerfile, so that its commands can be checked and run with no container engine."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def instructions(target):
    """The (keyword, argument) pairs that build a stage, those of its parent stages first."""
    stages = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if not line or line.startswith("#"):
            continue
        keyword, argument = line.split(maxsplit=1)
        if keyword == "FROM":
            parent, _, name = argument.split()
            stage = stages[name] = list(stages.get(parent, ()))
        else:
            stage.append((keyword, argument))
    return stages[target]


def start_command(target):
    last = dict(instructions(target))
    return [*json.loads(last["ENTRYPOINT"]), *json.loads(last["CMD"])]
