"""From a template to a response, with the headers that keep a page to itself."""

from pathlib import Path

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from stagewatch.protocol.views import Token

from . import assets
from .browser import csrf_token

CONTENT_POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'self'",
        "style-src 'self'",
        "img-src 'self'",
        "connect-src 'self'",
        "form-action 'self'",
        "base-uri 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # The browser refuses innerHTML and its kin.
    ]
)
HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
)


def render(
    request: Request, page: str, caller: Token | None, status: int = 200, **values: object
) -> HTMLResponse:
    html = _TEMPLATES.get_template(f"{page}.html").render(
        page=page,
        asset=assets.address,
        caller=caller,
        may_change=caller is not None and caller.role in ("admin", "user"),
        csrf=csrf_token(request),
        **values,
    )
    return HTMLResponse(html, status, HEADERS)
