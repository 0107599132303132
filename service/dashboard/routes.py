"""Joins the dashboard to the service's application."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from stagewatch.report.html import ASSETS

from . import browser, login, pages


class CheckedFiles(StaticFiles):
    """Browsers ask before they reuse a file, so an upgrade never mixes old and new modules."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def mount(app: FastAPI) -> None:
    app.state.browser_login = browser.api_caller
    for router in (login.links, login.router, pages.router):
        app.include_router(router)
    app.mount("/static/report", CheckedFiles(directory=ASSETS))
    app.mount("/static", CheckedFiles(directory=Path(__file__).with_name("static")))
