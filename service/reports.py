"""Stored reports, each with the evidence that it rests on."""

import zlib

import sqlalchemy as sa

from stagewatch.diagnosis.evidence import Bundle, Evidence
from stagewatch.protocol.views import RankStack, RunReport
from stagewatch.report.model import Report
from stagewatch.slowness.evidence import Profiles
from stagewatch.slowness.trace import perfetto_trace

from .errors import NotFound
from .store.database import Row, Tx, view_of
from .store.tables import reports

_KEPT_APART = ("slowdown", "profile")
"""From the hang reports, which programs act on."""
_WITHOUT_BUNDLE = sa.select(*(column for column in reports.c if column.name != "bundle"))


def compress(evidence: Evidence) -> bytes:
    return zlib.compress(evidence.to_json(), 1)


def save(tx: Tx, report_id: str, attempt: Row, report: Report, bundle: bytes | None = None) -> None:
    """Add a report, or update it in place. `bundle` is compressed."""
    values = {
        "status": report.status,
        "cause": report.cause,
        "kind": report.trigger if report.trigger in _KEPT_APART else None,
        "report": report.model_dump_json(include=set(Report.model_fields)),
        **({"bundle": bundle} if bundle else {}),
    }
    if not tx.execute(reports.update().where(reports.c.id == report_id), values).rowcount:
        owner = {"run_id": attempt.run_id, "attempt": attempt.number}
        tx.insert(reports, id=report_id, created_at=tx.now, **owner, **values)


def delete(tx: Tx, report_id: str) -> None:
    tx.execute(reports.delete().where(reports.c.id == report_id))


def find(tx: Tx, report_id: str) -> RunReport | None:
    row = tx.one(_WITHOUT_BUNDLE.where(reports.c.id == report_id))
    return view_of(RunReport, row, **dict(Report.model_validate_json(row.report))) if row else None


def get(tx: Tx, report_id: str) -> RunReport:
    if report := find(tx, report_id):
        return report
    raise _missing(report_id)


def bundle_json(tx: Tx, report_id: str) -> bytes:
    if packed := tx.scalar(sa.select(reports.c.bundle).where(reports.c.id == report_id)):
        return zlib.decompress(packed)
    raise _missing(report_id)


def bundle(tx: Tx, report_id: str) -> Bundle:
    return Bundle.model_validate_json(bundle_json(tx, report_id))


def trace_of(report: Report, bundle: bytes) -> bytes | None:
    profiles = (
        Profiles.model_validate_json(bundle).profiles if report.trigger in _KEPT_APART else []
    )
    return perfetto_trace(profiles[-1]) if profiles else None


def ids_of_run(tx: Tx, run_id: str, kind: str | None = None) -> list[str]:
    """Oldest first."""
    query = sa.select(reports.c.id).where(reports.c.run_id == run_id, reports.c.kind == kind)
    return tx.column(query.order_by(reports.c.number))


def newest_profile(tx: Tx, run_id: str) -> Row | None:
    """Its id and its time."""
    query = sa.select(*reports.c["id", "created_at"]).filter_by(run_id=run_id, kind="profile")
    return tx.one(query.order_by(reports.c.number.desc()).limit(1))


def rank_stack(tx: Tx, run_id: str, rank: int) -> RankStack:
    for report_id in reversed(ids_of_run(tx, run_id)[-10:]):
        report = get(tx, report_id)
        if stacks := [group for group in report.stacks if rank in group.ranks]:
            return RankStack(report_id=report.id, created_at=report.created_at, stacks=stacks)
    raise NotFound(f"no recent report has a stack of rank {rank}; ask for a dump")


def _missing(report_id: str) -> NotFound:
    return NotFound(f"there is no report with the id {report_id!r}")
