"""Saved evidence bundles."""

import re
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import from_json

from stagewatch.errors import StagewatchError

from ..evidence import BUNDLE_VERSION, Bundle, Capture

_START = re.compile(r'\s*\{\s*"(?:version|world_size|builtin_trainer|captures|pasted|logged)"')


def is_bundle(text: str) -> bool:
    return _START.match(text) is not None and '"captures"' in text


def read_bundle(name: str, text: str) -> Bundle:
    try:
        bundle = Bundle.model_validate_json(text)
    except ValidationError as error:
        bundle = _salvage(name, text, error)
    _check_version(name, bundle.version)
    if not bundle.logged and not any(capture.nodes for capture in bundle.captures):
        raise StagewatchError(f"{name} is an evidence bundle with no capture in it")
    return bundle


def _check_version(name: str, version: object) -> None:
    if isinstance(version, int) and version > BUNDLE_VERSION:
        raise StagewatchError(
            f"{name} is an evidence bundle of version {version}, and this Stagewatch reads up to "
            f"{BUNDLE_VERSION}; upgrade it"
        )


def _salvage(name: str, text: str, error: ValidationError) -> Bundle:
    """Keeps the whole captures of a file that was cut short. Part of one would blame the rest."""
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"]))
    problem = f"{where}: {first['msg']}" if where else first["msg"]
    try:
        data = from_json(text, allow_partial=True)
        _check_version(name, data.get("version"))
        if first["type"] == "json_invalid" and len(data["captures"]) > 1:
            bundle = Bundle.model_validate({**data, "captures": data["captures"][:-1]})
            _note(bundle, f"{name} is cut short, so its newest capture is left out.")
            return bundle
    except (ValueError, KeyError, TypeError):
        pass
    raise StagewatchError(f"{name} is a damaged evidence bundle ({problem}); copy it again")


def combine(bundles: Sequence[tuple[str, Bundle]]) -> Bundle:
    """Joins the bundles of a job's different nodes. Of several stalls, the last is read."""
    name, last = bundles[-1]
    if len(bundles) == 1:
        return last
    newest = [capture for _, bundle in bundles for capture in bundle.captures[-1:]]
    ranks = [rank.rank for capture in newest for node in capture.nodes for rank in node.ranks]
    if len(set(ranks)) < len(ranks):
        _note(last, f"Of {len(bundles)} bundles, only the last was read: {name}.")
        return last
    # The nodes' captures were not taken in step, so two of them would prove nothing.
    stalled = [c.stalled_seconds for c in newest if c.stalled_seconds is not None]
    nodes = [node for capture in newest for node in capture.nodes]
    joined = Capture(stalled_seconds=min(stalled, default=None), nodes=nodes)
    return last.model_copy(update={"captures": [joined]})


def _note(bundle: Bundle, note: str) -> None:
    for capture in bundle.captures[-1:]:
        for node in capture.nodes[:1]:
            node.notes.insert(0, note)
