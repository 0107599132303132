"""Holds a deployment's command lines and variables to what the program accepts."""

import typer

from stagewatch.cli.main import build_app
from stagewatch.service.settings import ServiceSettings


def parse(words):
    """The options of `stagewatch WORDS...`. Raises on any that the command does not take."""
    command = typer.main.get_command(build_app(words)).commands[words[0]]
    return command.make_context(words[0], words[1:]).params


def assert_known_variables(names):
    known = {f"STAGEWATCH_{field.upper()}" for field in ServiceSettings.model_fields}
    assert {name for name in names if name.startswith("STAGEWATCH_")} <= known
