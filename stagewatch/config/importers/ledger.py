"""Accounts for every setting of an imported job, so that none is dropped silently."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from ..load import merge
from ..problems import Problem, SpecError, shown
from ..quantities import whole

T = TypeVar("T")


@dataclass
class Ledger:
    """The trainer section so far, and what became of each setting."""

    trainer: dict[str, Any] = field(default_factory=dict)
    mapped: dict[str, str] = field(default_factory=dict)
    """The setting's name, and the key of the trainer that it went into."""
    no_effect: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def put(self, key: str, value: object) -> None:
        if value is not None:
            self.trainer = merge(self.trainer, {key: value})

    def get(self, key: str) -> Any:
        value: Any = self.trainer
        for part in key.split("."):
            value = (value or {}).get(part)
        return value

    def refuse(self, name: str, reason: str) -> None:
        self.problems.append(Problem(name, reason))


class Settings:
    """Flags or config keys. Reading one takes it, so that what is left over can be judged."""

    def __init__(self, values: dict[str, Any], ledger: Ledger) -> None:
        self.left = dict(values)
        self.asked_for: list[str] = []
        self._ledger = ledger

    def take(self, names: str, read: Callable[[Any], T], into: str) -> T | None:
        """The value under any of the space-separated names. `into` is where it ends up."""
        found = None
        self.asked_for += names.split()
        for name in names.split():
            if name in self.left:
                value = self.left.pop(name)
                self._ledger.mapped[name] = into
                try:
                    found = read(value)
                except ValueError as error:
                    raise SpecError([(name, f"is {shown(value)}, but {error}")]) from None
        return found

    def copy(
        self, names: str, read: Callable[[Any], T], key: str, default: T | None = None
    ) -> None:
        """Puts a setting's value at the trainer's `key`."""
        value = self.take(names, read, key)
        self._ledger.put(key, default if value is None else value)

    def ignore(self, patterns: str) -> list[str]:
        """Lists the settings that fit as having no effect, and returns their names."""
        names = [name for name in self.left if matches(name, patterns)]
        self._ledger.no_effect += names
        for name in names:
            del self.left[name]
        return names


def matches(name: str, patterns: str) -> bool:
    """Whether the name fits any of the space-separated glob patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def positive(value: object) -> int:
    if (number := whole(value)) < 1:
        raise ValueError("must be at least 1")
    return number


def switch(value: object) -> bool:
    """A flag with no value is on. Shell templates put quotes around their booleans."""
    text = str(value).lower()
    if text not in ("", "true", "1", "false", "0"):
        raise ValueError("must be true or false")
    return text in ("", "true", "1")
