"""Submitting, listing and controlling runs."""

from typing import Annotated, Any

from fastapi import Depends, Query
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from stagewatch.config.load import merge
from stagewatch.config.plan import Plan, check_files, plan
from stagewatch.config.spec import RunSpec
from stagewatch.protocol.requests import (
    Changes,
    Clone,
    Deletion,
    FromConfig,
    Relabel,
    Resume,
    Rollback,
)
from stagewatch.protocol.views import (
    FINISHED_STATES,
    Checkpoint,
    Deleted,
    Dump,
    Page,
    Run,
    RunState,
    Token,
)

from ..fleet.gpu_memory import memory_warnings, warn_of_small_gpus
from ..masking import has_secrets
from ..runs import branching, checkpoints, control, deletion, labels, lookup, submission
from ..runs.submission import Submitter
from ..sharing import limits
from ..store.database import Row, Tx
from ..tokens import require_control, require_owner
from .auth import CAN_READ, Reader, TheService, Writer
from .openapi import RUN_BODY
from .parameters import Cursor, Document, IdempotencyKey, Limit, Names, Search
from .routing import guarded_router

MAX_RUNS_IN_PAGE = 1000

router = guarded_router("/v1", "runs", CAN_READ)


async def _submitter(caller: Writer, idempotency_key: IdempotencyKey = None) -> Submitter:
    return Submitter(caller.name, idempotency_key or None, team=caller.team)


async def _submitted(body: Document) -> dict[str, Any] | FromConfig:
    try:
        return FromConfig.model_validate(body) if "config" in body else body
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


TheSubmitter = Annotated[Submitter, Depends(_submitter)]
Submitted = Annotated[dict[str, Any] | FromConfig, Depends(_submitted)]


def _owned(tx: Tx, reference: str, caller: Token) -> Row:
    run = lookup.find(tx, reference)
    require_control(caller, run)
    if caller.role != "admin" and run.owner != caller.name and reference == run.name:
        lookup.refuse_namesake(tx, run, caller.name)
    return run


def _guard_secrets(run: Row, caller: Token) -> None:
    """A changed spec could make the run print them."""
    if has_secrets(run.spec):
        require_owner(caller, run.owner, f"run {run.id}, whose spec holds secrets,")


@router.post("/runs", status_code=201, openapi_extra=RUN_BODY)
def submit_run(
    service: TheService,
    caller: Writer,
    submitter: TheSubmitter,
    body: Submitted,
    dedicated: bool = False,
) -> Run:
    """The body is a run spec (see /v1/schema), or `{"config", "version", "overrides"}`."""
    submitter = submitter.asking(body, dedicated)
    with service.db.read() as tx:
        if run_id := submission.earlier(tx, submitter):
            return lookup.show(tx, run_id)
        spec, made_from = submission.requested(tx, body, caller)
    check_files(spec)
    with service.db.write() as tx:
        run_id = submission.create(tx, spec, submitter, made_from, dedicated=dedicated)
        run = lookup.show(tx, run_id)
    warn_of_small_gpus(service, run_id)
    return run


@router.post("/plan", openapi_extra=RUN_BODY)
def plan_run(service: TheService, caller: Reader, body: Submitted, dedicated: bool = False) -> Plan:
    """Check and size what POST /v1/runs would be given."""
    with service.db.read() as tx:
        spec, _ = submission.requested(tx, body, caller)
        asked = {"priority": spec.priority, "ranks": spec.ranks}
        limits.require_within(tx, caller.name, asked, dedicated=dedicated)
    result = plan(spec)
    result.warnings += memory_warnings(service, spec)
    return result


@router.get("/runs")
def list_runs(
    service: TheService,
    state: Annotated[list[RunState], Query(default_factory=list)],
    tag: Names,
    search: Search = "",
    owner: str | None = None,
    team: str | None = None,
    order: lookup.Order = "newest",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Page[Run]:
    wanted = [*lookup.filters("", state, owner, team), *lookup.with_words(search)]
    wanted += labels.having(tag)
    with service.db.read() as tx:
        return lookup.listed(tx, wanted, order, cursor, min(limit, MAX_RUNS_IN_PAGE))


@router.get("/run-counts")
def count_runs(service: TheService) -> dict[RunState, int]:
    with service.db.read() as tx:
        return lookup.counts(tx)


@router.get("/runs/{run}")
def get_run(service: TheService, run: str) -> Run:
    with service.db.read() as tx:
        return lookup.view(lookup.find(tx, run), tx.now)


@router.patch("/runs/{run}")
def update_run(service: TheService, caller: Writer, run: str, body: Relabel) -> Run:
    """Change its tags or notes, in any state."""
    with service.db.write() as tx:
        found = _owned(tx, run, caller)
        labels.change(tx, found, body, caller.name)
        return lookup.show(tx, found.id)


@router.delete("/runs/{run}", status_code=204)
def delete_run(service: TheService, caller: Writer, run: str) -> None:
    with service.db.write() as tx:
        deletion.delete(tx, _owned(tx, run, caller))
    service.deleted.set()


@router.post("/run-deletions")
def delete_runs(service: TheService, caller: Writer, body: Deletion) -> Deleted:
    """Delete the finished runs that match, except those that are pinned or that others need."""
    if caller.role != "admin":
        body.owner = body.owner or caller.name
        require_owner(caller, body.owner, "each of these runs")
    result = deletion.delete_matching(service.db, body)
    if not body.dry_run:
        service.deleted.set()
    return result


@router.post("/runs/{run}/pause")
def pause_run(service: TheService, caller: Writer, run: str) -> Run:
    with service.db.write() as tx:
        found = _owned(tx, run, caller)
        control.pause(tx, service.settings, found, caller.name)
        return lookup.show(tx, found.id)


@router.post("/runs/{run}/resume")
def resume_run(service: TheService, caller: Writer, run: str, body: Resume | None = None) -> Run:
    body = body or Resume()
    layout = {"trainer": {"parallel": body.parallel}} if body.parallel else {}
    with service.db.write() as tx:
        found = _owned(tx, run, caller)
        if body.overrides:
            _guard_secrets(found, caller)
            if found.dedicated:  # It would run the caller's code under the owner's account.
                require_owner(caller, found.owner, f"the spec of the dedicated run {found.id}")
        control.resume(tx, found, merge(layout, body.overrides), caller.name)
        return lookup.show(tx, found.id)


@router.post("/runs/{run}/cancel")
def cancel_run(service: TheService, caller: Writer, run: str) -> Run:
    with service.db.write() as tx:
        found = _owned(tx, run, caller)
        control.cancel(tx, service.settings, found, caller.name)
        return lookup.show(tx, found.id)


@router.post("/runs/{run}/restart")
def restart_run(service: TheService, caller: Writer, run: str) -> Run:
    with service.db.write() as tx:
        found = _owned(tx, run, caller)
        control.restart(tx, service.settings, found, caller.name)
        return lookup.show(tx, found.id)


@router.post("/runs/{run}/dump", status_code=202)
def dump_run(service: TheService, caller: Writer, run: str) -> Dump:
    with service.db.write() as tx:
        return Dump(report_id=control.dump(tx, _owned(tx, run, caller), caller.name))


@router.post("/runs/{run}/clone", status_code=201)
def clone_run(
    service: TheService,
    caller: Writer,
    submitter: TheSubmitter,
    run: str,
    body: Clone | None = None,
) -> Run:
    body = body or Clone()
    submitter = submitter.asking("clone", run, body)
    with service.db.write() as tx:
        if run_id := submission.earlier(tx, submitter):
            return lookup.show(tx, run_id)
        found = lookup.find(tx, run)
        _guard_secrets(found, caller)
        spec, note = branching.clone(tx, found, body), f"cloned from run {found.id}"
        clone = lookup.show(tx, _branch(tx, found, body, spec, submitter, note))
    warn_of_small_gpus(service, clone.id)
    return clone


@router.post("/runs/{run}/rollback", status_code=201)
def roll_back_run(
    service: TheService, caller: Writer, submitter: TheSubmitter, run: str, body: Rollback
) -> Run:
    submitter = submitter.asking("rollback", run, body)
    with service.db.write() as tx:
        if run_id := submission.earlier(tx, submitter):
            return lookup.show(tx, run_id)
        found = _owned(tx, run, caller)
        _guard_secrets(found, caller)
        note = f"rolled back from run {found.id} to step {body.step}"
        run_id = _branch(tx, found, body, branching.rollback(tx, found, body), submitter, note)
        if body.cancel and found.state not in FINISHED_STATES:
            control.cancel(tx, service.settings, found, caller.name)
        return lookup.show(tx, run_id)


def _branch(tx: Tx, run: Row, body: Changes, spec: RunSpec, submitter: Submitter, note: str) -> str:
    made_from = submission.inherited(tx, run, body.overrides, spec)
    return submission.create(tx, spec, submitter, made_from, dedicated=run.dedicated, note=note)


@router.put("/runs/{run}/checkpoints/{step}/pin")
def pin_checkpoint(service: TheService, caller: Writer, run: str, step: int) -> Checkpoint:
    with service.db.write() as tx:
        return checkpoints.set_pin(tx, _owned(tx, run, caller).id, step, True, caller.name)


@router.delete("/runs/{run}/checkpoints/{step}/pin")
def unpin_checkpoint(service: TheService, caller: Writer, run: str, step: int) -> Checkpoint:
    with service.db.write() as tx:
        return checkpoints.set_pin(tx, _owned(tx, run, caller).id, step, False, caller.name)
