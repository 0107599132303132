"""Where the specs of several runs differ, down to the argument. Pure.

Secrets are compared only among the runs of one owner. Otherwise anyone could try out guesses at
another's password, by submitting runs that hold them.
"""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from stagewatch.redaction import MASK

from ..masking import masked

UNCOMPARED = ("name", "tags", "notes")


class Word(BaseModel):
    text: str
    differs: bool
    secret: int | None = None
    """Equal secrets of one owner have the same number."""


class Difference(BaseModel):
    key: str
    values: list[list[Word] | None]
    """One for each run. Null where it is not set."""


@dataclass(frozen=True)
class _Word:
    shown: str
    option: str
    """The option that it follows: `--lr 1` and `--seed 1` have no word in common."""
    secret: Hashable = None


def differences(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> list[Difference]:
    """Takes each run's owner and its spec, with the secrets in it."""
    specs = [dict(_settings(owner, spec, masked(spec), "")) for owner, spec in runs]
    found = []
    for key in dict.fromkeys(key for spec in specs for key in spec if key not in UNCOMPARED):
        values = [spec.get(key) for spec in specs]
        if len(set(values)) > 1:
            found.append(Difference(key=key, values=_marked(values)))
    return found


def _settings(
    owner: str, real: Any, shown: Any, key: str
) -> Iterator[tuple[str, tuple[_Word, ...]]]:
    if isinstance(real, dict):
        for name in real:
            yield from _settings(owner, real[name], shown[name], f"{key}.{name}".lstrip("."))
    elif isinstance(real, list) and any(isinstance(item, dict) for item in real):
        for index, pair in enumerate(zip(real, shown, strict=True)):
            yield from _settings(owner, *pair, f"{key}[{index}]")
    elif real is not None and real != []:
        yield key, tuple(_words(owner, _split(real), _split(shown)))


def _split(value: Any) -> list[str]:
    if isinstance(value, str):
        return value.split(" ")
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _words(owner: str, real: list[str], shown: list[str]) -> Iterator[_Word]:
    if len(real) != len(shown):  # A mask covers several words.
        real = [" ".join(real)] * len(shown)
    option = ""
    for hidden, word in zip(real, shown, strict=True):
        option = word.partition("=")[0] if word.startswith("--") else option
        yield _Word(word, option, (owner, hidden) if MASK in word else None)


def _marked(values: list[tuple[_Word, ...] | None]) -> list[list[Word] | None]:
    common = set.intersection(*(set(words or ()) for words in values))
    if all(common.issuperset(words or ()) for words in values):  # Only their order differs.
        common = set()
    odd = (word.secret for words in values for word in words or () if word not in common)
    numbers = {secret: n for n, secret in enumerate(dict.fromkeys(filter(None, odd)), 1)}

    def marked(word: _Word) -> Word:
        return Word(text=word.shown, differs=word not in common, secret=numbers.get(word.secret))

    return [None if words is None else list(map(marked, words)) for words in values]
