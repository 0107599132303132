"""Who a browser's request comes from, and whether one of our own pages sent it."""

import hmac
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import FormData

from stagewatch.protocol.views import Token

from ..api.routing import bounded
from ..context import Service
from ..errors import Forbidden, Refusal
from . import sessions

CSRF_HEADER = "X-CSRF-Token"
MOST_FILES = 10_000
MAX_URL_ENCODED_BYTES = 2**20
"""Decoding more would hold up the workers' heartbeats. Large forms are multipart."""


class TooLarge(Refusal):
    status = 413


def cookie_name(request: Request) -> str:
    """Cookies ignore ports, and servers behind SSH tunnels differ in nothing else."""
    return f"stagewatch_{request.url.port}" if request.url.port else "stagewatch"


def cookie(request: Request) -> str:
    return request.cookies.get(cookie_name(request), "")


def csrf_token(request: Request) -> str:
    """Derived from the cookie, so every server process knows it and another site cannot."""
    return hmac.new(cookie(request).encode(), b"csrf", "sha256").hexdigest()


def logged_in(request: Request) -> Token | None:
    if not cookie(request):
        return None
    service: Service = request.app.state.service
    with service.db.read() as tx:
        return sessions.find(tx, cookie(request), "cookie")


def api_caller(request: Request) -> Token | None:
    """What the API asks when a request has no Authorization header."""
    token = logged_in(request)
    sent = request.headers.get(CSRF_HEADER, "")
    is_ours = hmac.compare_digest(sent.encode(), csrf_token(request).encode())
    if token and request.method not in ("GET", "HEAD") and not is_ours:
        raise Forbidden(f"a change needs the page's {CSRF_HEADER} header; reload the page")
    return token


async def own_form(request: Request, limit: int) -> FormData:
    """The fields of a plain form, which can set no header: the browser says where it is from."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_ours = headers["sec-fetch-site"] in ("same-origin", "none")
    else:  # Browsers send that header only to HTTPS and to localhost.
        is_ours = "origin" not in headers or urlsplit(headers["origin"])[1] == headers.get("host")
    if not is_ours:
        raise Forbidden("this form was sent from another site; open the dashboard and try again")
    if not headers.get("content-type", "").startswith("multipart/"):
        limit = min(limit, MAX_URL_ENCODED_BYTES)
    refusal = TooLarge(f"the form is over its limit of {limit:,} bytes; go back and send less")
    limited = Request(request.scope, bounded(request, limit, refusal))
    return await limited.form(max_files=MOST_FILES, max_part_size=limit)
