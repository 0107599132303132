"""Spec files and overrides, as plain data that can be sent to a server."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewatch.errors import CURLY, StagewatchError

from .documents import MAX_DEPTH, Bare, check_size, parse_document, read_text
from .problems import SpecError, shown
from .quantities import DOTTED
from .spec import DATASET_PREFIX

# Values that stay as typed even where they look like numbers: `1e-4`, `007`, `1.10`.
_TEXT_KEYS = {"name", "path", "pretrained", "tokenizer", "text_key", "dir", "run", "curriculum"}
_TEXT_KEYS |= {"python", "cwd", "code", "commit", "stored", "export", "notes"}
_TEXT_GROUPS = {"args", "resume_args", "setup", "env", "tags"}
_EITHER_OR = {
    "validation": ("every", "every_tokens"),
    "checkpoint": ("every", "every_tokens"),
    "curriculum": ("steps", "tokens"),
}
"""In these groups, an override of one key takes the place of the other."""


def load_spec(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Relative paths mean relative to the file, and in `KEY=VALUE` to the current folder."""
    path = Path(path)
    data = anchored(parse_text(read_text(path)), path.absolute().parent)
    return anchored(merge(data, parse_overrides(overrides)), Path.cwd())


def parse_text(text: str) -> dict[str, Any]:
    """A spec or a curriculum, in YAML or JSON."""
    data = _resolved(parse_document(text), ())
    if not isinstance(data, dict):
        raise SpecError([("", f"the text is {shown(data)}, but must be `key: value` pairs")])
    data.pop("$schema", None)
    return data


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as overrides for `merge`. A value in brackets or quotes is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise StagewatchError(
                f"{shown(assignment)} is not KEY=VALUE; write trainer.stop.steps=100, say"
            )
        value = parse_document(text) if text.startswith(("[", "{", '"', "'")) else Bare(text)
        is_variable = key.split(".")[-2:-1] == ["env"]
        overrides[key] = text if is_variable else _resolved(value, tuple(key.split(".")))
    return overrides


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Groups merge key by key; lists and plain values are replaced. `a.b` means b inside a."""
    check_size(overrides)
    return _merged(base, overrides, 0, "")


def _merged(base: object, overrides: Mapping[str, Any], depth: int, group: str) -> dict[str, Any]:
    if depth > MAX_DEPTH:
        raise SpecError([("", f"an override is nested deeper than {MAX_DEPTH} levels")])
    merged = dict(base) if isinstance(base, Mapping) else {}
    if group == "curriculum" and isinstance(base, str):
        merged = {"stored": base}
    if group == "curriculum" and overrides.get("stored"):
        merged = {}
    rivals = _EITHER_OR.get(group, ())
    if any(overrides.get(key) is not None for key in rivals):
        merged = {key: value for key, value in merged.items() if key not in rivals}
    for dotted, value in overrides.items():
        key, _, rest = dotted.partition(".")
        inner = {rest: value} if rest else value
        merged[key] = (
            _merged(merged.get(key), inner, depth + 1, key) if isinstance(inner, Mapping) else inner
        )
    return merged


def leaves(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no group, under its dotted key."""
    for key, value in group.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _resolved(value: object, keys: tuple[str, ...]) -> object:
    if isinstance(value, dict):
        return {key: _resolved(item, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, (*keys, "")) for item in value]
    if not isinstance(value, Bare):
        return value
    if len(keys) > 1 and keys[-2] in _TEXT_GROUPS:
        return str(value)
    key = next(filter(None, reversed(keys)), "").rpartition(".")[2]
    if key in _TEXT_KEYS - {"name", "notes"} and value.startswith(CURLY) and value.endswith(CURLY):
        message = (
            f"is {shown(str(value))}, in curly quotes, which are read as part of it; remove them"
        )
        raise SpecError([(".".join(filter(None, keys)), message)])
    if DOTTED.fullmatch(value) and value.endswith(".000"):
        return str(value)  # As a number it would pass for a whole one, a thousand times too small.
    resolved = value.resolve()
    return str(value) if keys and keys[-1] in _TEXT_KEYS and resolved is not None else resolved


def anchored(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A copy of the spec, in which relative paths start from `folder`."""

    def absolute(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def folder_or_name(name: str) -> str:
        is_folder = name != "bytes" and os.path.exists(folder / name)
        return absolute(name) if is_folder or name.startswith((".", "~")) else name

    return _with_paths(data, absolute, folder_or_name)


def with_home(data: dict[str, Any]) -> dict[str, Any]:
    """A copy of the spec, in whose paths `~/` is written out."""

    def expanded(path: str) -> str:
        return os.path.expanduser(path) if path.partition("/")[0] == "~" else path

    return _with_paths(data, expanded, expanded)


def _with_paths(
    data: dict[str, Any], absolute: Callable[[str], str], folder_or_name: Callable[[str], str]
) -> dict[str, Any]:
    data = copy.deepcopy(data)

    def program(name: str) -> str:
        return absolute(name) if "/" in name else name

    def source(path: str) -> str:
        return path if path.startswith(DATASET_PREFIX) else absolute(path)

    for keys in ("data.path", "data.path.path", "validation.path"):
        _replace(data, ["trainer", *keys.split(".")], source)
    for keys in ("checkpoint.dir", "export"):
        _replace(data, ["trainer", *keys.split(".")], absolute)
    _replace(data, ["trainer", "data", "tokenizer"], folder_or_name)
    _replace(data, ["trainer", "model", "pretrained"], folder_or_name)
    script = data.get("script")
    # With `code`, the paths lie in an uploaded folder.
    if isinstance(script, dict) and not script.get("code"):
        _replace(script, ["path"], absolute)
        _replace(script, ["cwd"], absolute)
        _replace(script, ["python"], program)
    return data


def _replace(value: object, keys: list[str], change: Callable[[str], str]) -> object:
    """Changes the text at `keys` in place, in each item of any list on the way."""
    if isinstance(value, list):
        return [_replace(item, keys, change) for item in value]
    if keys and isinstance(value, dict) and keys[0] in value:
        value[keys[0]] = _replace(value[keys[0]], keys[1:], change)
    return change(value) if not keys and value and isinstance(value, str) else value
