"""Slowdown reports, profiles and their traces."""

from fastapi import Response

from stagewatch.protocol.requests import ProfileRequest
from stagewatch.protocol.views import Dump, Page, RunReport

from .. import reports
from ..errors import NotFound
from ..runs import lookup, profiles
from ..tokens import require_control
from .auth import CAN_READ, TheService, Writer
from .parameters import Cursor, Limit
from .reports import Age, page_of_reports, saved_as
from .routing import guarded_router

router = guarded_router("/v1", "slowness", CAN_READ)


@router.get("/runs/{run}/slowdowns")
def list_slowdowns(
    service: TheService, run: str, order: Age = "oldest", cursor: Cursor = None, limit: Limit = 100
) -> Page[RunReport]:
    with service.db.read() as tx:
        return page_of_reports(tx, run, "slowdown", order, cursor, limit)


@router.post("/runs/{run}/profile", status_code=202)
def profile_run(
    service: TheService, caller: Writer, run: str, body: ProfileRequest | None = None
) -> Dump:
    with service.db.write() as tx:
        require_control(caller, found := lookup.find(tx, run))
        return Dump(report_id=profiles.ask(tx, found, (body or ProfileRequest()).seconds))


@router.get("/runs/{run}/profile")
def get_newest_profile(service: TheService, run: str) -> RunReport:
    """The run's newest profile, whether somebody asked for it or not."""
    with service.db.read() as tx:
        if newest := reports.newest_profile(tx, lookup.find(tx, run).id):
            return reports.get(tx, newest.id)
    raise NotFound("the run has not been profiled yet; ask for a profile")


@router.get("/reports/{report_id}/trace", response_class=Response)
def download_trace(service: TheService, report_id: str) -> Response:
    """One step of a slowdown report or a profile, for ui.perfetto.dev."""
    with service.db.read() as tx:
        trace = reports.trace_of(reports.get(tx, report_id), reports.bundle_json(tx, report_id))
    if trace is None:
        raise NotFound("only a slowdown report or a profile has a trace")
    headers = saved_as(f"{report_id}-trace.json")
    return Response(trace, media_type="application/json", headers=headers)
