"""Reads server-sent events."""

from collections.abc import Iterator
from typing import NamedTuple

import httpx


class SentEvent(NamedTuple):
    id: str | None
    kind: str
    data: str


def read_events(response: httpx.Response) -> Iterator[SentEvent]:
    """The service sends each event's data as one line of JSON."""
    fields: dict[str, str] = {}
    for line in _lines(response):
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield SentEvent(fields.get("id"), fields.get("event", "message"), fields["data"])
            fields = {}


def _lines(response: httpx.Response) -> Iterator[str]:
    # Not iter_lines: it also splits at U+2028 and the like, which JSON strings may hold.
    pending = ""
    for chunk in response.iter_text():
        *lines, pending = (pending + chunk).split("\n")
        yield from (line.removesuffix("\r") for line in lines)
