"""Checks a spec while it is typed."""

from pydantic import BaseModel

from stagewatch.config.load import parse_text
from stagewatch.config.plan import Plan
from stagewatch.config.problems import SpecError
from stagewatch.errors import StagewatchError
from stagewatch.protocol.requests import FromConfig
from stagewatch.protocol.views import FieldError
from stagewatch.report.wording import printable

from ..api.auth import Reader, TheService
from ..api.problems import MAX_ERRORS
from ..api.routing import guarded_router
from ..api.runs import plan_run
from ..errors import Invalid

router = guarded_router("/new", "dashboard")


class Draft(BaseModel):
    spec: str | FromConfig


class Verdict(BaseModel):
    plan: Plan | None = None
    errors: list[FieldError] = []


@router.post("/check", include_in_schema=False)
def check_draft(service: TheService, caller: Reader, draft: Draft) -> Verdict:
    """As POST /v1/plan, but errors are an answer: a browser logs each refusal as a fault."""
    try:
        body = parse_text(draft.spec) if isinstance(draft.spec, str) else draft.spec
        return Verdict(plan=plan_run(service, caller, body))
    except StagewatchError as error:
        found = _by_field(error)[:MAX_ERRORS]
    return Verdict(errors=[FieldError(field=printable(f), message=printable(m)) for f, m in found])


def _by_field(error: StagewatchError) -> list[tuple[str, str]]:
    if isinstance(error, SpecError):
        return list(error.errors)
    return [(error.field, error.message) if isinstance(error, Invalid) else ("", str(error))]
