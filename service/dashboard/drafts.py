"""What the editors need: a stored spec as YAML, and a check of one while it is typed."""

import re
from typing import Any

from pydantic import BaseModel

from stagewatch.config.documents import write_yaml
from stagewatch.config.load import merge, parse_text
from stagewatch.config.plan import Plan
from stagewatch.config.problems import SpecError
from stagewatch.config.spec import KILL_AFTER
from stagewatch.errors import StagewatchError
from stagewatch.protocol.requests import FromConfig
from stagewatch.protocol.views import FieldError
from stagewatch.redaction import MASK

from .. import documents
from ..api.auth import CAN_READ, Reader, TheService
from ..api.documents import Version
from ..api.parameters import MaybeWhole, Search
from ..api.problems import by_field, field_errors
from ..api.routing import guarded_router
from ..api.runs import plan_run
from ..masking import masked, redactor_of
from ..runs import lookup
from ..store.database import Row

_UNQUOTED_MASK = re.compile(rf"(?<=[ \[,]){re.escape(MASK)}(?= *(?:$|[,\]}}#]))", re.MULTILINE)

router = guarded_router("/drafts", "dashboard", CAN_READ)


class Draft(BaseModel):
    spec: str | FromConfig


class Verdict(BaseModel):
    plan: Plan | None = None
    errors: list[FieldError] = []


@router.get("/run/{run}", include_in_schema=False)
def show_spec(service: TheService, run: str) -> dict[str, str]:
    with service.db.read() as tx:
        return {"text": write_yaml(_to_submit_again(lookup.find(tx, run).spec))}


@router.get("/clone/{run}", include_in_schema=False)
def start_from_run(
    service: TheService, run: str, name: Search = "", step: MaybeWhole = None
) -> dict[str, str]:
    """The spec that a clone would get, with another `name` and from the checkpoint of `step`."""
    with service.db.read() as tx:
        found = lookup.find(tx, run)
    changes: dict[str, Any] = {"name": name or found.name, "notes": None}
    if found.spec.get("trainer"):
        init = {"run": found.id, "step": step, "weights_only": False}
        changes |= {"trainer.export": None} | ({"trainer.checkpoint.init": init} if step else {})
    return {"text": write_yaml(merge(_to_submit_again(found.spec), changes)), "name": found.name}


def _to_submit_again(spec: dict[str, Any]) -> dict[str, Any]:
    """Without the default of `kill_after`: written out, it would end ranks that visibly work."""
    watchdog = spec["watchdog"]
    unset = watchdog["kill_after"] == KILL_AFTER and watchdog.get("spare_working") is None
    return merge(masked(spec), {"watchdog.kill_after": None} if unset else {})


@router.get("/{kind}/{name}", include_in_schema=False)
def start_from_stored(
    service: TheService, kind: documents.Kind, name: str, version: Version = None
) -> dict[str, str | int]:
    with service.db.read() as tx:
        stored = documents.get(tx, kind, name, version)
    spec = masked(({"name": name} if kind == "config" else {}) | stored.spec)
    return {"text": _as_written(stored, spec) or write_yaml(spec), "version": stored.version}


def _as_written(stored: Row, spec: dict[str, Any]) -> str | None:
    """The YAML that was stored, with its comments, if that says the same once it is masked."""
    if not stored.text or stored.text.lstrip().startswith("{"):
        return None
    text = redactor_of(stored.spec).text(stored.text.replace("\r\n", "\n"), setting=True)
    text = _UNQUOTED_MASK.sub(f'"{MASK}"', text)
    try:
        if stored.kind == "curriculum":  # It is stored with its defaults.
            return None if "spec" in parse_text(text) else text
        if "name" not in parse_text(text):
            text = write_yaml({"name": spec["name"]}) + text
        return text if parse_text(text) == spec else None
    except SpecError:
        return None


@router.post("/check", include_in_schema=False)
def check_draft(service: TheService, caller: Reader, draft: Draft) -> Verdict:
    """As POST /v1/plan, but errors are an answer: a browser logs each refusal as a fault."""
    try:
        body = parse_text(draft.spec) if isinstance(draft.spec, str) else draft.spec
        return Verdict(plan=plan_run(service, caller, body))
    except StagewatchError as error:
        return Verdict(errors=field_errors(by_field(error)))
