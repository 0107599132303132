"""The names that the manual shows, and so that programs are written against."""

import inspect
import re

from pydantic import BaseModel
from typer.main import get_command

import stagewatch
from stagewatch.cli.main import COMMANDS, HIDDEN, build_app

PRIVATE_REPORT_FIELDS = ("held_up_seconds", "holding_up", "awaits_proof")
# What a release's lists hold although its manual does not show it.
_NOT_SHOWN = re.compile(
    "|".join(
        [
            r"^stagewatch slurm-(job|ended)\b",
            r"^spec \w+Spec\.|^spec DataSource\.",  # Class names. `spec_keys` has the keys.
            r"^post /v1/workers(/\{\}/(heartbeat|records|evidence))?( |$)|^get /v1/code/",
            r"^post /v1/watches/",
            r"^post /v1/(configs|curricula) \?name$",
            r"Client\.(stream\(after_log|dump\(timeout|submit_config\(dedicated)\)",
            rf"\.({'|'.join(PRIVATE_REPORT_FIELDS)})$",
        ]
    )
)


def shown(names):
    return {name for name in names if not _NOT_SHOWN.search(name)}


def surface():
    """One line for each command, option, export, method, argument and field."""
    return sorted(shown([*_commands(), *_exports()]))


def routes(openapi):
    """One line for each route, and for each parameter and field that it takes or gives."""
    definitions = openapi["components"]["schemas"]
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            route = f"{method} {re.sub(r'{[^}]*}', '{}', path)}"
            yield route
            for parameter in operation.get("parameters", ()):
                if parameter["in"] != "path":
                    yield f"{route} ?{parameter['name']}"
            bodies = {"body": operation.get("requestBody", {}), **operation["responses"]}
            for which, body in bodies.items():
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                yield from _fields(f"{route} {which}", schema, definitions)


def spec_keys(definitions):
    return set(_fields("spec", definitions["RunSpec"], definitions))


def _fields(place, schema, definitions):
    """Dotted paths, since the names of the schemas on the way are nothing that a program sees."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, inner in schema.get("properties", {}).items():
        yield f"{place}.{name}"
        yield from _fields(f"{place}.{name}", inner, definitions)
    for inner in (
        *schema.get("anyOf", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from _fields(place, inner, definitions)


def _commands():
    for name in (name for title, names in COMMANDS.items() if title != HIDDEN for name in names):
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
