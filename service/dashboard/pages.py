"""The dashboard's pages. Reports are drawn here; the other pages fill themselves from the API."""

import base64
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from stagewatch.diagnosis.diagnose import diagnose
from stagewatch.diagnosis.parsing.read import read_evidence
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Token
from stagewatch.report import outline
from stagewatch.report.html import render_article, render_html
from stagewatch.report.markdown import render_markdown

from .. import reports
from ..api.auth import Reader, TheService
from ..errors import NotFound, Refusal, Unauthorized
from ..runs import lookup
from . import browser
from .rendering import render

MOST_COMPARED = 8
MAX_PASTED_BYTES = 64 * 2**20


class PageRoute(APIRoute):
    """Answers with a page where the API would answer with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                return await handle(request)
            except Unauthorized:
                here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
                return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
            except Refusal as error:
                title = HTTPStatus(error.status).phrase.capitalize()
                return render(request, "refused", None, error.status, title=title, problem=error)

        return handle_page


def _form_sender(request: Request) -> Token:
    if token := browser.logged_in(request):
        return token
    raise Unauthorized("log in first")


Sender = Annotated[Token, Depends(_form_sender)]


async def _pasted(request: Request, _: Sender) -> dict[str, str]:
    return await browser.own_form(request, MAX_PASTED_BYTES)


router = APIRouter(route_class=PageRoute, include_in_schema=False)


@router.get("/")
def runs(request: Request, caller: Reader) -> Response:
    return render(request, "runs", caller)


@router.get("/runs/{reference}")
def run(request: Request, service: TheService, caller: Reader, reference: str) -> Response:
    with service.db.read() as tx:
        found = lookup.find(tx, reference)
    return render(request, "run", caller, run=found)


@router.get("/compare")
def compare(
    request: Request,
    service: TheService,
    caller: Reader,
    references: Annotated[list[str] | None, Query(alias="run")] = None,
) -> Response:
    if not references or len(references) > MOST_COMPARED:
        raise NotFound(f"select 1 to {MOST_COMPARED} runs in the list to compare them")
    with service.db.read() as tx:
        ids = [lookup.find(tx, reference).id for reference in references]
    return render(request, "compare", caller, ids=ids)


@router.get("/new")
def new_run(request: Request, caller: Reader) -> Response:
    return render(request, "new", caller)


@router.get("/curricula")
def curricula(request: Request, caller: Reader) -> Response:
    return render(request, "curricula", caller)


@router.get("/workers")
def workers(request: Request, caller: Reader) -> Response:
    return render(request, "workers", caller)


@router.get("/reports/{report_id}")
def stored_report(
    request: Request, service: TheService, caller: Reader, report_id: str
) -> Response:
    with service.db.read() as tx:
        report = reports.get(tx, report_id)
        owner = lookup.find(tx, report.run_id)
    address = f"/v1/reports/{report.id}"
    downloads = {
        "Evidence bundle": f"{address}/bundle",
        "HTML": f"{address}/html",
        "Markdown": f"{address}/markdown",
        "JSON": address,
    }
    article, title = render_article(report, downloads), outline.title(report)
    return render(request, "report", caller, report=report, run=owner, title=title, article=article)


@router.get("/diagnose")
def diagnose_form(request: Request, caller: Reader) -> Response:
    return render(request, "diagnose", caller, text="", problem=None)


@router.post("/diagnose")
def pasted_report(
    request: Request, caller: Sender, form: Annotated[dict[str, str], Depends(_pasted)]
) -> Response:
    """Nothing is stored, so the downloads are inside the page."""
    sources = [(name.removeprefix("file:"), text) for name, text in form.items()]
    try:
        report = diagnose(read_evidence(sources))
    except StagewatchError as error:
        text = form.get("text", "")
        return render(request, "diagnose", caller, 422, text=text, problem=str(error))
    downloads = {
        "HTML": _inline("text/html", render_html(report)),
        "Markdown": _inline("text/markdown", render_markdown(report)),
        "JSON": _inline("application/json", report.model_dump_json(indent=2)),
    }
    article, title = render_article(report, downloads), outline.title(report)
    return render(request, "report", caller, run=None, title=title, article=article)


def _inline(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"
