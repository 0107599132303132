"""What is wrong with a spec: each problem names its field, the values and the fix."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stagewatch.errors import StagewatchError

from .fields import Section

MAX_PROBLEMS = 50

S = TypeVar("S", bound=Section)

_MAY_BE_SECRET = {("script",), ("script", "env"), ("script", "setup"), ("script", "command")}
_DEMANDS = {
    "greater_than": "must be more than {gt:,.15g}",
    "greater_than_equal": "must be at least {ge:,.15g}",
    "less_than": "must be less than {lt:,.15g}",
    "less_than_equal": "must be at most {le:,.15g}",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
    "finite_number": "must be a finite number",
    "string_type": "must be text",
    "string_too_short": "must not be empty",
    "string_too_long": "must have at most {max_length:,} characters",
    "too_short": "must have at least {min_length} items",
    "too_long": "must have at most {max_length:,} items",
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    **dict.fromkeys(("list_type", "tuple_type"), "must be a list, such as [a, b]"),
    **dict.fromkeys(("model_type", "dict_type"), "must be a group of `key: value` pairs"),
}


class Problem(NamedTuple):
    field: str
    message: str


class SpecError(StagewatchError):
    """A spec that cannot run."""

    def __init__(self, errors: Iterable[tuple[str, str]]) -> None:
        self.errors = [Problem(*error) for error in errors]
        super().__init__(self.errors)

    def __str__(self) -> str:
        lines = (f"{field}: {text}" if field else text for field, text in self.errors)
        return "\n".join(map(printable, lines))


def refuse(problems: Iterable[Problem]) -> None:
    """Raise SpecError if there are any."""
    if found := list(problems):
        raise SpecError(found[:MAX_PROBLEMS])


def validate(section: type[S], data: object) -> S:
    try:
        return section.model_validate(data)
    except ValidationError as error:
        details = error.errors(include_url=False)[:MAX_PROBLEMS]
        raise SpecError(_explain(section, detail) for detail in details) from None


def shown(value: object) -> str:
    """A user's value, short and free of control characters."""
    brief = reprlib.Repr()
    brief.maxstring, brief.maxlevel = 120, 2
    return "empty" if value is None else brief.repr(value)


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or start a new line."""
    return "".join(character if character.isprintable() else "?" for character in text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _explain(root: type[Section], error: ErrorDetails) -> Problem:
    path = [part for part in error["loc"] if part not in ("<text>", "<group>", "[key]")]
    field = ".".join(printable(str(part)[:100]) for part in path)
    keys = tuple(part for part in path if isinstance(part, str))
    value = error["input"]
    if error["type"] == "extra_forbidden":
        return Problem(field, _unknown_key(root, keys))
    if error["type"] == "missing":
        inner = _keys_in(root, keys)
        return Problem(field, "is missing; add it" + (f" (keys: {inner})" if inner else ""))
    context = error.get("ctx", {})
    demand = _DEMANDS.get(error["type"], "").format(**context) or f"is not valid: {error['msg']}"
    if error["type"] == "literal_error" and isinstance(value, str):
        demand += did_you_mean(value, context["expected"].split("'")[1::2])
    if keys[:2] in _MAY_BE_SECRET:
        return Problem(field, demand)
    return Problem(field, f"is {shown(value)}, but {demand}")


def _unknown_key(root: type[Section], keys: tuple[str, ...]) -> str:
    parent, key = keys[:-1], keys[-1]
    paths = key_paths(root)
    elsewhere = [".".join(path) for path in paths if path[-1] == key]
    siblings = [path[-1] for path in paths if path[:-1] == parent]
    hint = did_you_mean(key, siblings)
    if elsewhere:
        close = difflib.get_close_matches(key, siblings, n=1, cutoff=0.75)
        hint = f" here; did you mean {' or '.join(close + elsewhere)}?"
    return "is not a known key" + (hint or f"; the keys here are {_keys_in(root, parent)}")


def _keys_in(root: type[Section], parent: tuple[str, ...]) -> str:
    return ", ".join(path[-1] for path in key_paths(root) if path[:-1] == parent)


@cache
def key_paths(section: type[Section]) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    for name, field in section.model_fields.items():
        key = field.alias or name
        paths.append((key,))
        for inner in _sections_in(field.annotation):
            paths += [(key, *path) for path in key_paths(inner)]
    return paths


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if inner := get_args(annotation):
        for argument in inner:
            yield from _sections_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
