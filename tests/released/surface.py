"""The names that programs are written against, outside HTTP."""

import inspect

from pydantic import BaseModel
from typer.main import get_command

import stagewatch
from stagewatch.cli.main import COMMANDS, build_app


def surface():
    """One line for each command, option, export, method, argument, field and spec key."""
    return sorted({*_commands(), *_exports(), *_spec_keys()})


def _commands():
    for section in COMMANDS.values():
        for name in section:
            yield from _command(f"stagewatch {name}", get_command(build_app([name])).commands[name])


def _command(words, command):
    yield words
    for parameter in command.params:
        yield from (f"{words} {option}" for option in parameter.opts if option.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{words} {name}", inner)


def _exports():
    for name in stagewatch.__all__:
        value = getattr(stagewatch, name)
        yield f"stagewatch.{name}"
        if inspect.isfunction(value):
            yield from _arguments(f"stagewatch.{name}", value)
        elif inspect.isclass(value) and issubclass(value, BaseModel):
            yield from (f"stagewatch.{name}.{field}" for field in value.model_fields)
    for name, method in inspect.getmembers(stagewatch.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            yield from _arguments(f"stagewatch.Client.{name}", method)


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        positional = argument.kind is argument.POSITIONAL_OR_KEYWORD
        yield f"{name}({argument.name}{f' at {place}' if positional else ''})"


def _spec_keys():
    schema = stagewatch.RunSpec.model_json_schema()
    for section, definition in schema["$defs"].items():
        yield from (f"spec {section}.{key}" for key in definition.get("properties", ()))
