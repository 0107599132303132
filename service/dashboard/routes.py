"""Joins the dashboard to the service's application."""

from fastapi import APIRouter, FastAPI, Response

from ..errors import NotFound
from . import browser, drafts, login, pages
from .assets import assets

files = APIRouter(include_in_schema=False)


@files.get("/static/{name}")
async def static_file(name: str, v: str = "") -> Response:
    if not (asset := assets().get(name)):
        raise NotFound(f"the dashboard has no file {name!r}")
    # During an upgrade, a page of one version may ask a server of another.
    keep = "max-age=31536000, immutable" if v == asset.version else "no-store"
    return Response(asset.text, media_type=asset.media_type, headers={"Cache-Control": keep})


def mount(app: FastAPI) -> None:
    app.state.browser_login = browser.api_caller
    for router in (files, pages.router, drafts.router, login.links, login.router):
        app.include_router(router)
