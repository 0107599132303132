"""Which runs are seeds of one experiment, what to call it, and whether their losses compare."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stagewatch.config.load import leaves
from stagewatch.config.spec import RunSpec
from stagewatch.report.wording import shortened

_NO_BEARING = re.compile(
    r"(?!trainer\.|script\.|external\.).*|script\.commit|trainer\.(seed|export|stop\.minutes"
    r"|validation\.every.*|checkpoint\.(?!init).*)"
)
"""Keys that change neither what a run learns nor how fast."""
_SEED = re.compile(r"(?i)(?<!\S)(?:--)?seed[= ](\d{1,18})(?!\S)")

Settings = dict[str, Any]


def seed_and_settings(spec: Mapping[str, Any]) -> tuple[int | None, Settings]:
    """The settings are by dotted key. A script's seed is its `--seed`, or `SEED` in its `env`."""
    flat = {key: value for key, value in leaves(spec) if value is not None}
    settings = {key: value for key, value in flat.items() if not _NO_BEARING.fullmatch(key)}
    if spec.get("trainer"):
        return flat["trainer.seed"], settings
    seed = None
    if re.fullmatch(r"\d{1,18}", settings.get("script.env.SEED", "")):
        seed = int(settings.pop("script.env.SEED"))
    for key in ("script.args", "script.command", "external.command"):
        words = settings.get(key, "")
        if found := _SEED.search(line := words if isinstance(words, str) else " ".join(words)):
            seed, settings[key] = int(found[1]), " ".join(_SEED.sub("", line).split())
    return seed, settings


def differing(groups: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in groups for key in settings)
    return [key for key in keys if any(one.get(key) != groups[0].get(key) for one in groups)]


def labels(
    members: Sequence[Sequence[tuple[str, int | None]]], shown: Sequence[Settings]
) -> list[str]:
    """For groups of (name, seed): their names without the seed, or else how the groups differ."""
    names = [" / ".join(dict.fromkeys(_without_seed(*run) for run in runs)) for runs in members]
    described = [
        f"{name} ({_described(settings)})" if names.count(name) > 1 and settings else name
        for name, settings in zip(names, shown, strict=True)
    ]
    return [
        label if described.count(label) == 1 else f"{label} #{number}"
        for number, label in enumerate(described, 1)
    ]


def held_out(spec: RunSpec) -> Settings:
    """What decides the text that a run validates on, and what a token of it is."""
    if not (trainer := spec.trainer):
        return {"the kind of run": "script"}
    data, path = trainer.data, trainer.validation.path
    return {
        "the kind of run": "trainer",
        "validation.path": path,
        "validation.samples": trainer.validation.samples,
        "model.seq_len": trainer.model.seq_len,
        "data.tokenizer": data.tokenizer or trainer.model.pretrained or "bytes",
        "data.text_key": data.text_key,
        "data.isolate_documents": data.isolate_documents,
        "data.path": None if path else data.sources,
        "data.split": None if path else [share / sum(data.split) for share in data.split],
    }


def _without_seed(name: str, seed: int | None) -> str:
    return re.sub(rf"(?i)[-_ ,/](seed[-_= ]?{seed}(?!\d)|s?{seed}$)", "", name) or name


def _described(settings: Settings) -> str:
    """Short enough for a label: a whole section that one group lacks is named once."""
    parts = {}
    for key, value in settings.items():
        section, name = key.split(".")[-2:] if "." in key else ("", key)
        siblings = [v for k, v in settings.items() if k.split(".")[-2:-1] == [section]]
        if section == "curriculum" and all(v is None for v in siblings):
            parts[section] = "no curriculum"
        elif value is not None:
            parts[key] = f"{name}={value if isinstance(value, str) else json.dumps(value)}"
    return shortened(", ".join(parts.values()) or "defaults", 60)
