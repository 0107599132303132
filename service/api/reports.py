"""Stored reports, and the diagnosis of pasted evidence."""

from typing import Literal

from fastapi import Response
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from stagewatch.diagnosis.diagnose import diagnose
from stagewatch.diagnosis.parsing.read import read_evidence
from stagewatch.protocol.requests import Pasted
from stagewatch.protocol.views import Page, RunReport
from stagewatch.report.html import render_html
from stagewatch.report.markdown import render_markdown
from stagewatch.report.model import Report

from .. import reports
from ..runs import lookup
from ..store.database import Tx
from .auth import CAN_READ, TheService
from .openapi import EVIDENCE_BODY
from .parameters import RawBody, page_of
from .routing import guarded_router

router = guarded_router("/v1", "reports", CAN_READ)
Age = Literal["oldest", "newest"]


@router.get("/reports/{report_id}")
def get_report(service: TheService, report_id: str) -> RunReport:
    with service.db.read() as tx:
        return reports.get(tx, report_id)


@router.get("/reports/{report_id}/bundle", response_class=Response)
def download_bundle(service: TheService, report_id: str) -> Response:
    with service.db.read() as tx:
        bundle = reports.bundle_json(tx, report_id)
    return Response(bundle, media_type="application/json", headers=saved_as(f"{report_id}.json"))


@router.get("/reports/{report_id}/markdown", response_class=Response)
def get_report_as_markdown(service: TheService, report_id: str) -> Response:
    return Response(render_markdown(get_report(service, report_id)), media_type="text/markdown")


@router.get("/reports/{report_id}/html", response_class=HTMLResponse)
def download_report_as_html(service: TheService, report_id: str) -> HTMLResponse:
    with service.db.read() as tx:
        report, bundle = reports.get(tx, report_id), reports.bundle_json(tx, report_id)
        name = lookup.find(tx, report.run_id).name
    origin = f"{name} · attempt {report.attempt} · {report.created_at:%Y-%m-%d %H:%M:%S} UTC"
    page = render_html(report, bundle=bundle, trace=reports.trace_of(report, bundle), origin=origin)
    return HTMLResponse(page, headers=saved_as(f"{report_id}.html"))


@router.post("/diagnose", openapi_extra=EVIDENCE_BODY)
def diagnose_evidence(body: RawBody) -> Report:
    """Dumps, logs or an evidence bundle, as they are or in the JSON form. Nothing is stored."""
    text = body.decode("utf-8-sig", errors="replace")
    try:
        pasted = Pasted.model_validate_json(text)
    except ValidationError:
        pasted = Pasted(text=text)
    sources = [*pasted.files.items(), *([("pasted text", pasted.text)] if pasted.text else [])]
    return diagnose(read_evidence(sources))


def page_of_reports(
    tx: Tx, run: str, kind: str | None, order: Age, cursor: int | None, limit: int
) -> Page[RunReport]:
    ids = reports.ids_of_run(tx, lookup.find(tx, run).id, kind)
    page = page_of(ids if order == "oldest" else ids[::-1], cursor, min(limit, 100))
    return Page(items=[reports.get(tx, report_id) for report_id in page.items], next=page.next)


def saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="stagewatch-{name}"'}
