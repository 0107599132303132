"""A browser that asks for a page gets a page, also where the API would answer with JSON."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from stagewatch.protocol.views import Problem

from ..api import problems
from ..errors import Refusal, Unauthorized
from .rendering import render


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                return await handle(request)
            except Unauthorized:
                here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
                return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
            except Refusal as error:
                return _as_page(request, await problems.respond(request, error))

        return handle_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


def install(app: FastAPI) -> None:
    """For the API, and for what no page's route sees, such as an unknown address."""
    for kind in problems.KINDS:
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    answer = await problems.respond(request, error)
    wants_page = "text/html" in request.headers.get("accept", "")
    is_api = request.url.path.startswith("/v1/")
    return _as_page(request, answer) if wants_page and not is_api else answer


def _as_page(request: Request, answer: Response) -> Response:
    problem = Problem.model_validate_json(bytes(answer.body))
    why = "there is no page at this address" if problem.detail == problem.title else problem.detail
    title = problem.title.capitalize()
    return render(request, "refused", None, problem.status, title=title, problem=why)
