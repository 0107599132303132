"""The server's address, as the client and the worker read it."""

import ipaddress
from contextlib import suppress

import httpx

from .errors import StagewatchError


def server_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip().rstrip("/"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise StagewatchError(
        f"the server's URL (STAGEWATCH_URL) is {text!r}; give it as http://HOST:PORT"
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
