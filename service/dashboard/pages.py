"""The dashboard's pages. Reports are drawn here; the other pages fill themselves from the API."""

from pathlib import Path
from pydoc_data import topics
from typing import Any

from fastapi import Request, Response

from stagewatch.report import outline
from stagewatch.report.html import BUNDLE, TRACE, render_article

from .. import reports
from ..api.auth import Reader, TheService
from ..runs import lookup
from ..store.tables import runs as run_table
from .refusals import page_router
from .rendering import render

router = page_router()


def _add_plain(address: str, page: str) -> None:
    """A page that needs nothing but its template."""

    @router.get(address, name=page)
    def show(request: Request, caller: Reader) -> Response:
        return render(request, page, caller)


_add_plain("/", "runs")
for _page in ("compare", "curricula", "workers", "usage"):
    _add_plain(f"/{_page}", _page)


@router.get("/runs/{reference}")
def run(request: Request, service: TheService, caller: Reader, reference: str) -> Response:
    with service.db.read() as tx:
        found = lookup.view(lookup.find(tx, reference), tx.now)
        init = (found.spec["trainer"] or {}).get("checkpoint", {}).get("init")
        parent = init and tx.one(run_table.select().where(run_table.c.id == init["run"]))
    silent_after, parent_name = service.settings.silent_after, parent.name if parent else ""
    return render(request, "run", caller, run=found, parent=parent_name, silent_after=silent_after)


@router.get("/runs/{reference}/split")
def time_split(service: TheService, _caller: Reader, reference: str, known: str = "") -> Any:
    """The newest profile as the run's page shows it, unless the page has that `version`."""
    with service.db.read() as tx:
        newest = reports.newest_profile(tx, lookup.find(tx, reference).id)
        version = newest and f"{newest.id} {newest.created_at}"
        if newest is None or version == known:
            return {"version": version}
        report = reports.get(tx, newest.id)
    return {
        "version": version,
        "id": report.id,
        "created_at": report.created_at,
        "seconds": report.profiled_seconds,
        "summary": report.summary if report.culprits else None,
        "columns": outline.SHARES,
        "rows": outline.splits(report),
    }


@router.get("/new")
def new_run(request: Request, caller: Reader) -> Response:
    """The example trains on Python's own manual, the one text that every install has."""
    return render(request, "new", caller, corpus=topics.__file__, home=Path.home())


@router.get("/reports/{report_id}")
def stored_report(
    request: Request, service: TheService, caller: Reader, report_id: str
) -> Response:
    with service.db.read() as tx:
        report = reports.get(tx, report_id)
        owner = lookup.find(tx, report.run_id)
    address = f"/v1/reports/{report.id}"
    downloads = {
        BUNDLE: f"{address}/bundle",
        "HTML": f"{address}/html",
        "Markdown": f"{address}/markdown",
        "JSON": address,
    }
    if report.lost_share is not None:
        downloads = {TRACE: f"{address}/trace"} | downloads
    is_live = (owner.state, owner.attempts) == ("stalled", report.attempt)
    is_live &= report.trigger == "stall" and report.status != "recovered"
    if is_live:  # The page counts it on, where the report has only the time of its capture.
        report.stalled_seconds = None
    article, title = render_article(report, downloads), outline.title(report)
    shown = {"report": report, "run": owner, "title": title, "article": article}
    return render(request, "report", caller, 200, is_live=is_live, **shown)
